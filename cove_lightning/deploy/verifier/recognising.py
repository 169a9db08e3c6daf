"""Finds a verifier's own identities among the samples of an audit, since they say nothing about new identities."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import hashing
from cove_lightning.core.feedback import counted
from cove_lightning.core.population import Population
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import InputWarning, warn

IDENTICAL_COSINE = 0.9999
COSINES_AT_ONCE = 1 << 21


def hashes_of(names: Iterable[str]) -> list[str]:
    """What a verifier keeps of its identities' names."""
    return [f"{key:016x}" for key in hashing.derive_keys(hashing.text_keys(names), "calibration").tolist()]


def is_among(vectors: Tensor, units: Tensor) -> np.ndarray:
    """Return whether each quantised row is identical to one of the `units`."""
    return torch.cat([(chunk > IDENTICAL_COSINE).any(dim=1) for chunk in _cosines(vectors, units)]).cpu().numpy()


def own_identities(
    samples: Population, units: Tensor, cohort: Tensor | None, label_hashes: Sequence[str], template_size: int | None
) -> set[str]:
    """The names of those identities that calibrated a verifier or are in its cohort, with a warning if any do.

    Args:
        samples: Single samples, since another seed would pool other templates than calibration did.
        units, cohort: The verifier's quantised rows, before any whitening.
        label_hashes: Those of the verifier's own identities, starting with one for each unit.
    """
    kept = units if cohort is None else torch.cat([units, cohort.to(units.dtype)])
    found = set(samples.identity[is_among(samples.vectors, kept)].tolist())
    named = _known_by_name(samples, units, label_hashes, found)
    # A template equals none of its samples, so the identities behind templates are known only by name.
    if (template_size or 1) > 1 and (renamed := found.difference(named)):
        raise ValueError(
            f"The identity {samples.names[min(renamed)]!r} calibrated this verifier, which does not know it by that "
            "name. Others may have too, and those in its templates can be recognised only by name. Leave all "
            "calibration and cohort identities out of the audit."
        )
    found.update(named)
    if found:
        warn(
            f"The audit leaves out {counted(len(found), 'identity')} of calibration or the cohort, recognised by an "
            "equal sample or by name.",
            InputWarning,
        )
    return {samples.names[identity] for identity in found}


def _known_by_name(samples: Population, units: Tensor, label_hashes: Sequence[str], known: set[int]) -> list[int]:
    """The identities that are named as the verifier's own are, unless that may be chance.

    Two sets that are each numbered from 0 share most names of the smaller one. Such names count only if one of them is
    `known` by a sample too, or if most of them lie nearest to the unit of their name.
    """

    places = {each: place for place, each in enumerate(label_hashes)}
    place = np.array([places.get(each, -1) for each in hashes_of(samples.names)])
    shared = np.flatnonzero(place >= 0).tolist()
    are_numbered = all(samples.names[each][-1].isdigit() for each in shared)
    if not are_numbered or 2 * len(shared) < min(len(place), len(places)) or known.intersection(shared):
        return shared
    with_unit = np.flatnonzero((place >= 0) & (place < len(units)))
    firsts = samples.vectors[torch.as_tensor((samples.counts.cumsum() - samples.counts)[with_unit])]
    ranks = _ranks(firsts, units, place[with_unit])
    if 2 * np.count_nonzero(ranks == 1) > len(ranks):
        return shared
    if 2 * np.count_nonzero(10 * ranks <= len(units)) > len(ranks):  # a weak encoder still puts them near the top
        warn(
            f"{len(shared):,} identities have the names of calibration identities, and resemble them more than "
            "expected by chance. They are kept in the audit, since both sets may be numbered alike. If they are the "
            "same identities, leave them out; if not, give them other names.",
            InputWarning,
        )
    return []


def _ranks(rows: Tensor, units: Tensor, own: np.ndarray) -> np.ndarray:
    """For each quantised row, the place of its `own` unit among all units, from the nearest."""
    ranks, done = np.empty(len(rows), dtype=np.int64), 0
    for cosines in _cosines(rows, units):
        chunk = slice(done, done + len(cosines))
        bars = cosines.gather(1, torch.as_tensor(own[chunk], device=units.device)[:, None])
        ranks[chunk], done = (cosines >= bars).sum(dim=1).cpu().numpy(), chunk.stop
    return ranks


def _cosines(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """Yield the cosines between quantised rows and columns, a few rows at a time."""
    columns = columns.float()
    lengths = exact.paired_products(columns, columns)
    for chunk in rows.split(max(1, COSINES_AT_ONCE // len(columns))):
        yield exact.products(chunk, columns) / (exact.paired_products(chunk, chunk).double()[:, None] * lengths).sqrt()
