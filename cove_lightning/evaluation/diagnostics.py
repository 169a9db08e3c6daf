"""A report's diagnostics: what the engine found in the tail, under the user's own names."""

from cove_lightning.core.budgets import relative_error
from cove_lightning.core.population import Population
from cove_lightning.evaluation.measurements import Measurements, ScoredPairs
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.report.records import Diagnostics, Lookalike, Pair, Tail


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


def _named(population: Population, pairs: ScoredPairs) -> list[Pair]:
    sides = (map(population.named, units) for units in (pairs.first, pairs.second))
    return [
        Pair(identities=(one[0], other[0]), samples=(one[1], other[1]), score=float(score))
        for one, other, score in zip(*sides, pairs.scores, strict=True)
    ]
