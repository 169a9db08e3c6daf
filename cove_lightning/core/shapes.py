"""The shape of a calibration set: how many pairs it makes, alone and with trials."""

from dataclasses import dataclass
from math import comb


@dataclass(frozen=True)
class Shape:
    """One unit from each of `size` identities.

    With one side, any two units make a pair. With two, the first `probes` are probes and the rest references, and a
    pair is one of each.
    """

    size: int
    probes: int | None = None

    @classmethod
    def balanced(cls, size: int, two_sided: bool) -> "Shape":
        """The shape that a draw asks for."""
        return cls(size, size // 2 if two_sided else None)

    @property
    def two_sided(self) -> bool:
        """Whether probes and references are unlike."""
        return self.probes is not None

    def pairs(self, trials: int = 0) -> int:
        """The pairs among the calibration units and those of some trials."""
        if self.probes is None:
            return comb(self.size + 2 * trials, 2)
        return (self.probes + trials) * (self.size - self.probes + trials)

    @property
    def matching(self) -> int:
        """The most pairs that share no unit."""
        return self.size // 2 if self.probes is None else min(self.probes, self.size - self.probes)

    @property
    def most_load(self) -> int:
        """The pairs that join one trial to the calibration units."""
        return self.pairs(1) - self.pairs() - 1

    @property
    def adjacent(self) -> int:
        """How many other calibration pairs share a unit with any one."""
        return max(self.size - 2, 0) * (1 if self.two_sided else 2)

    def between(self, trials: int) -> int:
        """The pairs that join one trial's unit to another's."""
        return trials * (trials - 1) * (1 if self.two_sided else 2)
