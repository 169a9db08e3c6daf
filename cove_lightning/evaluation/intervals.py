"""The interval around a TAR, for the population that the identities come from."""

import numpy as np
from scipy.special import stdtrit

from cove_lightning.evaluation.measurements import Figures
from cove_lightning.render.headline import COVERAGE


def tar_interval(figures: Figures) -> dict[str, float]:
    """A result's `tar_population_error`, `tar_low` and `tar_high`. They need two draws and two identities."""
    tar, spread, varied = figures.tar.mean, figures.tar.spread, figures.variation
    if tar is None or spread is None or varied is None or varied.identities < 2:
        return {}
    draws = int(np.isfinite(figures.tar.by_draw).sum())
    parts, freedoms = np.array([varied.error**2, spread**2 / draws]), np.array([varied.freedom, draws - 1])
    variance = float(parts.sum())
    # Wilson's interval, on as many independent trials as would give this variance. Where all identities agree, the
    # variance says nothing, and each counts as one trial.
    trials, freedom = float(varied.identities), float(varied.identities - 1)
    if variance > 0 and 0 < tar < 1:
        trials, freedom = tar * (1 - tar) / variance, 1 / float(np.sum((parts / variance) ** 2 / freedoms))
    pull = float(stdtrit(freedom, (1 + COVERAGE) / 2)) ** 2 / trials
    centre, reach = (tar + pull / 2) / (1 + pull), (pull * tar * (1 - tar) + pull**2 / 4) ** 0.5 / (1 + pull)
    return {
        "tar_population_error": variance**0.5,
        "tar_low": min(max(centre - reach, 0.0), tar),
        "tar_high": max(min(centre + reach, 1.0), tar),
    }
