"""Which of some labelled samples are of a verifier's own identities, and so say nothing of new ones."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core import exact, hashing, templates
from cove_lightning.core.population import Population
from cove_lightning.core.scores import Units

IDENTICAL_COSINE = 0.9999
COSINES_AT_ONCE = 1 << 21
# A template is sought among the identities of so many of the samples nearest to it.
TEMPLATE_NEIGHBOURS = 5
# Labels of unrelated identities are taken for the verifier's own this rarely.
COINCIDENCE = 1e-3


def hashes_of(names: Iterable[str]) -> list[str]:
    """What a verifier keeps of its identities' names."""
    return [f"{key:016x}" for key in hashing.salted(hashing.text_keys(names), "calibration").tolist()]


def is_among(vectors: Tensor, units: Tensor) -> np.ndarray:
    """Which quantised rows are identical to one of some `units`."""
    return torch.cat([(some > IDENTICAL_COSINE).any(dim=1) for some in _cosines(vectors, units)]).cpu().numpy()


def own_identities(
    samples: Population, calibration: Units, label_hashes: Sequence[str], template_size: int | None
) -> set[str]:
    """The names of those identities that calibrated a verifier or are in its cohort.

    Args:
        samples: Single samples, since another seed would pool other templates than calibration did.
        label_hashes: Those of the identities that calibration was given, starting with one for each unit.
    """
    units, cohort = calibration.vectors, calibration.score.cohort
    kept = units if cohort is None else torch.cat([units, cohort.to(units.dtype)])
    found = set(samples.identity[is_among(samples.vectors, kept)].tolist())
    if template_size is not None and template_size > 1:
        found.update(_behind_templates(samples, kept, template_size))
    found.update(_with_own_labels(samples, units, label_hashes))
    return {samples.names[identity] for identity in found}


def _behind_templates(samples: Population, units: Tensor, size: int) -> Iterator[int]:
    """The identities of which some `size` samples pool into one of the units."""
    from scipy.optimize import nnls  # slow to import

    count = min(TEMPLATE_NEIGHBOURS, len(samples))
    nearest = torch.cat([some.topk(count, dim=1).indices for some in _cosines(units, samples.vectors)])
    ends = samples.counts.cumsum()
    for unit, suspects in zip(units.cpu(), samples.identity[nearest.cpu().numpy()], strict=True):
        for identity in np.unique(suspects[samples.counts[suspects] >= size]).tolist():
            own = samples.vectors[ends[identity] - samples.counts[identity] : ends[identity]].cpu()
            # A template is a sum with equal weights, so the samples that it came from get the largest ones.
            weights = nnls(own.numpy().T.astype(np.float64), unit.numpy().astype(np.float64))[0]
            pooled = exact.quantise(templates.pooled(own[np.argsort(weights)[-size:]][None]))
            if is_among(pooled, unit[None]).item():
                yield identity


def _with_own_labels(samples: Population, units: Tensor, label_hashes: Sequence[str]) -> list[int]:
    """The identities that are named as calibration's were, unless that is chance, as where each set counts from 0.

    By chance, an identity's sample would rank the unit of its name uniformly among all units. Fisher's method joins
    those ranks: the sum of -log(rank / units) over n identities is then no larger than a Gamma(n) variable.
    """
    from scipy.special import gammaincc

    places = {each: place for place, each in enumerate(label_hashes)}
    place = np.array([places.get(each, -1) for each in hashes_of(samples.names)])
    with_unit = np.flatnonzero((place >= 0) & (place < len(units)))
    if not len(with_unit):
        return []
    firsts = (samples.counts.cumsum() - samples.counts)[with_unit]
    own = torch.as_tensor(place[with_unit], device=units.device)[:, None]
    surprise, done = 0.0, 0
    for some in _cosines(samples.vectors[torch.as_tensor(firsts)], units):
        ranks = (some >= some.gather(1, own[done : done + len(some)])).sum(dim=1)
        surprise -= float((ranks.double() / len(units)).log().sum())
        done += len(some)
    return np.flatnonzero(place >= 0).tolist() if gammaincc(len(with_unit), surprise) < COINCIDENCE else []


def _cosines(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """The cosines of quantised rows with some others, a few rows at a time."""
    columns = columns.float()
    lengths = exact.paired_products(columns, columns)
    for some in rows.split(max(1, COSINES_AT_ONCE // len(columns))):
        yield exact.products(some, columns) / (exact.paired_products(some, some).double()[:, None] * lengths).sqrt()
