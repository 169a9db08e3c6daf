"""`measure`: the loop over draws, which gives every rule's TAR and FAR in each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from cove_lightning.core.rules import Rule
from cove_lightning.evaluation.engine import checks, reweighting, tails
from cove_lightning.evaluation.engine.draw import Draw
from cove_lightning.evaluation.engine.genuine import GenuineTrials
from cove_lightning.evaluation.engine.graph import build_graph
from cove_lightning.evaluation.engine.groups import GroupTally
from cove_lightning.evaluation.engine.impostors import ImpostorTrials, Ladder
from cove_lightning.evaluation.engine.series import Series, sampling_of
from cove_lightning.evaluation.engine.trials import Accepted
from cove_lightning.evaluation.measurements import Measurements
from cove_lightning.evaluation.protocol import Protocol

Progress = Callable[[range], Iterable[int]]


def measure(protocol: Protocol, *, reweight: bool = False, progress: Progress = iter) -> Measurements:
    """All that a report needs. With `reweight`, also what a comparison's intervals need."""
    settings, shift_p_value = protocol.settings, checks.shift_p_value(protocol)
    if not protocol.reachable:
        return Measurements(shift_p_value=shift_p_value)
    genuine, ladder = GenuineTrials(protocol), Ladder(protocol, protocol.tried)
    series = {rule: Series(settings.draws, genuine) for far in protocol.reachable for rule in settings.rules_at(far)}
    leads = [settings.cove(far) for far in protocol.reachable]
    tallies: dict[Rule, GroupTally] = {rule: GroupTally(protocol) for rule in leads if protocol.population.groups}
    _run_draws(protocol, series, genuine, ladder, tallies, progress)

    figures = {
        rule: each.figures(rule.sees_trials and ladder.oracle_is_sampled(rule.far)) for rule, each in series.items()
    }
    over = [rule for rule in leads if (figures[rule].far.mean or 0) > rule.level(protocol.shape)]
    explained = leads if settings.diagnostics else over if settings.split != "random" else []
    return Measurements(
        figures=figures,
        groups=[row for rule, tally in tallies.items() for row in tally.results(rule.far, series[rule])],
        sampling=sampling_of(genuine, series),
        tied=checks.tied(protocol),
        shift_p_value=shift_p_value,
        tails={rule.far: tails.impostor_tail(protocol, ladder, rule.far) for rule in explained},
        suspects=tails.suspects(protocol, genuine, ladder) if settings.diagnostics else None,
        reweighted_tars=reweighting.tars(protocol, genuine, ladder, {rule.far: series[rule] for rule in leads})
        if reweight
        else {},
    )


def measure_tar(protocol: Protocol) -> Measurements:
    """COVE's TAR alone, which takes no impostor trial."""
    if not protocol.reachable:
        return Measurements()
    genuine, settings = GenuineTrials(protocol), protocol.settings
    series: dict[Rule, Series] = {settings.cove(far): Series(settings.draws, genuine) for far in protocol.reachable}
    _run_draws(protocol, series, genuine, None, {}, iter)
    figures = {rule: each.figures() for rule, each in series.items()}
    return Measurements(
        figures=figures, tied=not any(each.tar.mean for each in figures.values()) and checks.tied(protocol)
    )


def _run_draws(
    protocol: Protocol,
    series: Mapping[Rule, Series],
    genuine: GenuineTrials,
    ladder: Ladder | None,
    tallies: Mapping[Rule, GroupTally],
    progress: Progress,
) -> None:
    depths = [depth for rule in series if (depth := rule.depth(protocol.shape)) > 0]
    graph = build_graph(
        protocol, depths, genuine.units, ladder, ladder.first_rung(min(protocol.reachable)) if ladder else 0
    )
    for index in progress(range(protocol.settings.draws)):
        draw = Draw(protocol, index, graph, ladder, max(depths))
        by_rung: dict[ImpostorTrials, dict[Series, Accepted]] = defaultdict(dict)
        tried = draw.tried[genuine.members]
        for rule, own in series.items():
            threshold = rule.threshold(draw)
            own.add_genuine(index, threshold, genuine.rates(draw.accepted(rule, genuine, threshold)), tried)
            if ladder is None:
                continue
            impostors = ladder.reaching(rule.far, threshold)
            by_rung[impostors][own] = accepted = draw.accepted(rule, impostors, threshold)
            if rule in tallies:
                tallies[rule].add(impostors, accepted, draw.tried)
        for impostors, asked in by_rung.items():
            for own, rate in zip(asked, impostors.rates(draw.tried, list(asked.values())), strict=True):
                own.add_impostors(index, rate, impostors)
