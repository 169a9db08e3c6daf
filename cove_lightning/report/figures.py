"""Which of a report's figures are quoted, and the keys under which they are logged."""

from collections.abc import Sequence

from cove_lightning.core.rules import get_rule
from cove_lightning.report.records import Result

# The coverage of every interval, and the p-value under which a test gives a warning.
COVERAGE = 0.95
SIGNIFICANCE = 0.01
COMMON_FAR = 1e-3
LOOSE_FAR = 1e-2
STEADY_BUDGET = 10
# The TAR at the best single threshold is logged under this prefix, to tell it from the guaranteed TAR.
PLAIN = "plain_"


def far_key(far: float) -> str:
    """Return the key of the TAR at a FAR, in the characters that every logger and file name takes.

    >>> far_key(1e-2), far_key(1.5e-4)
    ('tar_far_1e_2', 'tar_far_1p5e_4')
    """
    digits, exponent = f"{far:.11e}".split("e")
    return f"tar_far_{digits.rstrip('0').rstrip('.').replace('.', 'p')}e_{-int(exponent)}"


def dir_key(fpir: float) -> str:
    """Return the key of a search's DIR at an FPIR, such as `dir_fpir_1e_2`."""
    return far_key(fpir).replace("tar_far", "dir_fpir")


def ranking_rows(results: Sequence[Result]) -> list[Result]:
    """Return the results of COVE and of capped COVE, whether or not they have a TAR."""
    return [row for row in results if get_rule(row.rule).ranks]


def promised_rows(results: Sequence[Result]) -> list[Result]:
    """Return the results of COVE and of capped COVE that have a TAR, from the largest FAR down."""
    return sorted((row for row in ranking_rows(results) if row.tar is not None), key=lambda row: -row.far)


def cove_rows(results: Sequence[Result]) -> list[Result]:
    """Return the results of uncapped COVE that have a TAR, from the largest FAR down."""
    return [row for row in promised_rows(results) if get_rule(row.rule).is_default]


def leading_row(results: Sequence[Result]) -> Result | None:
    """Return the result to quote: COVE's nearest to a FAR of 1e-3, unless only a few pairs set its threshold."""
    rows = cove_rows(results) or promised_rows(results)
    steady = [row for row in rows if row.budget >= STEADY_BUDGET or row.far >= LOOSE_FAR] or rows[:1]
    return min(steady, key=lambda row: max(row.far / COMMON_FAR, COMMON_FAR / row.far), default=None)
