"""A report's diagnostics: what the engine found in the tail, under the user's own names."""

from functools import partial

from cove_lightning.core.budgets import relative_error
from cove_lightning.core.population import Population
from cove_lightning.evaluation.measurements import Measurements, ScoredPairs
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.report.records import Diagnostics, Lookalike, Mistakes, Pair, Tail


def diagnose(protocol: Protocol, measured: Measurements) -> Diagnostics | None:
    """The diagnostics, if they were measured."""
    if (found := measured.suspects) is None:
        return None
    population, tails = protocol.population, []
    for far, tail in measured.tails.items():
        level = protocol.whole.level(protocol.settings.cove(far))
        error = None if tail.zoo_index is None else relative_error(level, protocol.whole.shape, tail.zoo_index)
        tails.append(
            Tail(
                far=far,
                oracle_threshold=tail.threshold,
                zoo_index=tail.zoo_index,
                pairs=protocol.whole.shape.pairs(),
                effective_pairs=None if error is None else (1 - level) / (level * error**2),
                acceptance_by_load=found.acceptance_by_load[far],
                hubs=[Lookalike(*population.named(unit), rate) for unit, rate in tail.lookalikes.items()],
            )
        )
    return Diagnostics(
        tails=tails,
        worst_pairs=_named(population, found.worst_pairs),
        near_identical_count=found.near_identical_count,
        near_identical=_named(population, found.near_identical),
        samples_searched=found.samples_searched,
    )


def mistakes_of(protocol: Protocol, measured: Measurements) -> Mistakes | None:
    """The worst pairs. Only diagnostics name a sample by its row, since nothing else may depend on the rows' order."""
    if (found := measured.explanation) is None:
        return None
    named = partial(_named, protocol.population, by_row=protocol.settings.diagnostics)
    return Mistakes(
        false_accepts=named(found.false_accepts),
        missed_matches=named(found.missed_matches),
        near_identical=named(found.near_identical),
        misfiled=named(found.misfiled),
        zoo_index=found.zoo_index,
        samples_searched=found.samples_searched,
    )


def _named(population: Population, pairs: ScoredPairs, by_row: bool = True) -> list[Pair]:
    def name(unit: int) -> tuple[str, str]:
        identity, sample = population.named(unit)
        return identity, sample if by_row or population.sample_ids[population.rows[unit]] is not None else ""

    sides = (map(name, units) for units in (pairs.first, pairs.second))
    return [
        Pair(identities=(one[0], other[0]), samples=(one[1], other[1]), score=float(score))
        for one, other, score in zip(*sides, pairs.scores, strict=True)
    ]
