"""From the measurements of each cell to those of the whole."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from cove_lightning.core.rules import Rule
from cove_lightning.evaluation.grouping import MOST_CROSS_CELLS, Grouping
from cove_lightning.evaluation.measurements import Figures, Measurements, Rate, Reweighted, Sampling, Variation


def pool_cells(grouping: Grouping, parts: Sequence[Measurements]) -> Measurements:
    """`parts` follow `grouping.cells`. Where only the TAR was measured, they stop before the crossings."""
    rules = dict.fromkeys(rule for part in parts for rule in part.figures)
    fars = dict.fromkeys(far for part in parts for far in part.reweighted)
    return Measurements(
        figures={rule: _figures(grouping, parts, rule) for rule in rules},
        cells={name: part.figures for name, part in zip(grouping.within, parts, strict=False)},
        sampling=Sampling(
            cells=sum(bool(part.sampling.genuine or part.sampling.impostors) for part in parts),
            cross_cells=len(grouping.cross_cells) if grouping.sampled else None,
        ),
        tied=any(part.tied for part in parts),
        reweighted={
            far: Reweighted(*np.sum([part.reweighted[far] for part in parts if far in part.reweighted], axis=0))
            for far in fars
        },
    )


def _figures(grouping: Grouping, parts: Sequence[Measurements], rule: Rule) -> Figures:
    cells = [index for index, part in enumerate(parts) if rule in part.figures]
    figures = [parts[index].figures[rule] for index in cells]
    tried = np.array([each.identities_tried for each in figures])
    weights = grouping.weights[cells]
    far = _mean([each.far for each in figures], weights)
    across = [each.far.mean for index, each in zip(cells, figures, strict=True) if index >= len(grouping.within)]
    if grouping.sampled and len(means := [mean for mean in across if mean is not None]) > 1:
        share = grouping.weights[len(grouping.within) :].sum(axis=0).mean()
        far = Rate(
            far.by_draw, float(np.hypot(far.shared_error, share * np.std(means, ddof=1) / MOST_CROSS_CELLS**0.5))
        )
    sampled = grouping.sampled or any(each.sampled for each in figures)
    return Figures(_mean([each.tar for each in figures], tried), far, sampled, tried.sum(axis=0), _variation(figures))


def _variation(figures: Sequence[Figures]) -> Variation | None:
    """The pooled TAR's variation: that within the groups, and that of how many identities each happens to have.

    Group g has the TAR t_g with the error e_g, and the share w_g of all n identities. With t = sum w_g t_g:

        variance = sum (w_g e_g)^2 + sum w_g (t_g - t)^2 / n

    The degrees of freedom of that sum are Welch and Satterthwaite's: variance^2 / sum (term^2 / its freedom).
    """
    parts = [(each.tar.mean, *astuple(each.variation)) for each in figures if each.variation]
    if not parts:
        return None
    tars, errors, counts, freedoms = np.array(parts).T
    shares = counts / counts.sum()
    between = np.sum(shares * (tars - np.sum(shares * tars)) ** 2) / counts.sum()
    variances, freedoms = np.r_[(shares * errors) ** 2, between], np.r_[freedoms, counts.sum()]
    freedom = variances.sum() ** 2 / np.sum(variances**2 / freedoms) if variances.any() else counts.sum()
    return Variation(float(variances.sum() ** 0.5), int(counts.sum()), float(freedom))


def _mean(rates: Sequence[Rate], weights: np.ndarray) -> Rate:
    """The weighted mean in each draw. A cell that had no trial in a draw has no say in it.

    Cells are sampled apart, so their shared errors e_c, at overall shares w_c, add up to sqrt(sum (w_c e_c)^2).
    """
    by_draw = np.array([rate.by_draw for rate in rates])
    weights = weights * np.isfinite(by_draw)
    totals = weights.sum(axis=0)
    means = np.divide(
        (weights * np.nan_to_num(by_draw)).sum(axis=0), totals, out=np.full(len(totals), np.nan), where=totals > 0
    )
    shares = weights.sum(axis=1) / max(totals.sum(), 1e-300)
    return Rate(means, float(np.linalg.norm(shares * [rate.shared_error for rate in rates])))
