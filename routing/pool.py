"""The targets that one request may go to."""

from collections.abc import Sequence

from routing.model.target import Target
from routing.rendezvous import Rendezvous


class Pool:
    """Valid until a target comes, goes, restarts or changes its weight."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        self.by_cache = {target.cache: target for target in targets}
        self.by_name = {target.name: target for target in targets}
        self.heaviest = max(target.weight for target in targets)
        self.weighted = any(target.weight < self.heaviest for target in targets)
        self._rendezvous = Rendezvous({target.name: target.weight for target in targets})
        self._turn = -1

    def home(self, key: int) -> Target:
        return self.by_name[self._rendezvous.home(key)]

    def order(self, key: int) -> list[Target]:
        return [self.by_name[name] for name in self._rendezvous.order(key)]

    def next_in_turn(self) -> Target:
        self._turn = (self._turn + 1) % len(self.targets)
        return self.targets[self._turn]

    def least_loaded(self) -> Target:
        """Ties go to each in turn."""
        self.next_in_turn()
        turned = [*self.targets[self._turn :], *self.targets[: self._turn]]
        return min(turned, key=lambda target: (target.running + 1) / target.weight)
