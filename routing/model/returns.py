"""How likely text is to be asked for again, and how soon."""

from msgspec import Struct

MEMORY = 400  # prompts


class Habit(Struct, eq=False, gc=False):
    """What became of one kind of new text, such as all that follows one system prompt."""

    offered: float = 2
    returned: float = 1
    gap: float = 0  # mean seconds until it returned; 0 while none has

    @property
    def odds(self) -> float:
        return min(1, self.returned / self.offered)

    def offer(self) -> None:
        self.offered += 1
        if self.offered > MEMORY:
            self.offered /= 2
            self.returned /= 2

    def came_back(self, gap: float) -> None:
        self.gap += (gap - self.gap) / max(1, self.returned)
        self.returned += 1
