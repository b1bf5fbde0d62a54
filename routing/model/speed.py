"""How long the fleet's engines take, fitted to the times of their replies."""

from math import exp, log

FLEET_GAIN = 0.1


class Speed:
    """Seconds = step + bytes × (per_byte + per_depth × their place in the prompt) + per_token × output.

    All targets share the shape. Each has a slowness of its own, which multiplies it.
    """

    def __init__(self) -> None:
        # Of the order of a mid-sized model on one GPU. The first reply sets the scale.
        self.step = 0.03
        self.per_byte = 2e-5
        self.per_depth = 5e-11
        self.per_token = 0.02
        self.samples = 0

    def prefill(self, start: float, end: float) -> float:
        return (end - start) * (self.per_byte + self.per_depth * (start + end) / 2)

    def learn(
        self, start: float, end: float, ahead: float, output: int, seconds: float, slowness: float
    ) -> float:
        """Fit one reply, with `ahead` bytes' worth before it. Returns log(seconds ÷ forecast)."""
        flat = (end - start) * self.per_byte
        deep = self.prefill(start, end) - flat
        parts = self.step, flat + ahead * self.per_byte, deep, self.per_token * output
        forecast = sum(parts)
        error = log(max(seconds, 1e-5) / (forecast * slowness))
        self.samples += 1
        if self.samples == 1:
            factors = [exp(error)] * len(parts)
            error = 0
        else:
            # Each term takes the blame in proportion to its share. A stall must not move any of them far.
            limit = max(0.5, 8 / self.samples)
            error = min(max(error, -limit), limit)
            gain = max(FLEET_GAIN, self.samples**-0.5) * forecast / sum([part * part for part in parts])
            factors = [exp(gain * error * part) for part in parts]
        self.step = max(self.step * factors[0], 1e-5)
        self.per_byte = max(self.per_byte * factors[1], 1e-12)
        self.per_depth = min(max(self.per_depth * factors[2], self.per_byte * 1e-7), self.per_byte * 1e-4)
        self.per_token = max(self.per_token * factors[3], 1e-8)
        return error
