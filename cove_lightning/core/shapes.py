"""The shape of a calibration set: how many pairs it makes, alone and with trials."""

from dataclasses import dataclass
from math import comb


@dataclass(frozen=True)
class Shape:
    """One unit from each of `size` identities, any two of which make a pair."""

    size: int

    def pairs(self, trials: int = 0) -> int:
        """The pairs among the calibration units and those of some trials."""
        return comb(self.size + 2 * trials, 2)

    @property
    def matching(self) -> int:
        """The most pairs that share no unit."""
        return self.size // 2

    @property
    def most_load(self) -> int:
        """The pairs that join one trial to the calibration units."""
        return self.pairs(1) - self.pairs() - 1

    def between(self, trials: int) -> int:
        """The pairs that join one trial's unit to another's."""
        return 2 * trials * (trials - 1)
