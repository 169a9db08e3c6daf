"""Splitting identities into roles, such as cohort, calibration and held back. No other module does this."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from cove_lightning.core import hashing


def split_keys(names: list[str], seed: int) -> np.ndarray:
    """Return the sort keys by which identities are split into parts before an evaluation or a calibration."""
    return hashing.derive_keys(hashing.text_keys(names), "parts", int(seed))


def cohort_keys(names: list[str], seed: int) -> np.ndarray:
    """Return the sort keys by which an evaluation holds out its cohort, independent of any earlier split."""
    return hashing.derive_keys(hashing.identity_keys(names, seed), "cohort")


def split_identities(
    identities: Sequence[str] | Mapping[str, int],
    shares: Mapping[str, float],
    seed: int,
    *,
    sort_keys: Callable[[list[str], int], np.ndarray] = split_keys,
    least_rows: Mapping[str, int] | None = None,
) -> dict[str, set[str]]:
    """Return the identities of each role. Row order plays no part.

    Args:
        identities: Each row's identity, or each identity's number of rows.
        shares: Each role's share of the identities.
        least_rows: The fewest rows that a role needs. Such a role takes identities from the next one.
    """
    if not math.isclose(sum(shares.values()), 1) or min(shares.values()) <= 0:
        raise ValueError(f"The shares must be positive and add up to 1, found {dict(shares)}.")
    sizes = Counter(identities)
    names = list(sizes)
    order = [names[index] for index in np.argsort(sort_keys(names, seed))]
    rows_before = np.cumsum([0, *(sizes[name] for name in order)])
    roles, start = {}, 0
    for role, share in zip(shares, accumulate(shares.values()), strict=True):
        enough = int(np.searchsorted(rows_before, rows_before[start] + (least_rows or {}).get(role, 0)))
        end = min(max(round(len(order) * share), enough), len(order))
        roles[role] = set(order[start:end])
        start = end
    return roles


def rows_by_role(identities: Sequence[str], shares: Mapping[str, float], seed: int) -> dict[str, list[int]]:
    """Split the identities into roles and return each role's rows. Refuse a role that would be empty."""
    rows = {}
    for role, members in split_identities(identities, shares, seed).items():
        if not members:
            raise ValueError(
                f"The part {role} would get none of the {len(set(identities)):,} identities. Raise its share."
            )
        rows[role] = [row for row, identity in enumerate(identities) if identity in members]
    return rows
