"""The entry to the engine: from a protocol to plain measurements."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cove_lightning.core.feedback import progress
from cove_lightning.core.rules import Rule
from cove_lightning.core.rules.best_score import SearchRule
from cove_lightning.core.scoring import pairs, shift
from cove_lightning.core.scoring.pairs import Edges
from cove_lightning.evaluation.calibration_cells import Cell
from cove_lightning.evaluation.engine import explaining, graph, reweighting
from cove_lightning.evaluation.engine.ladder import Ladder
from cove_lightning.evaluation.engine.loop import DrawResults, run_draws
from cove_lightning.evaluation.engine.scored_trials import GenuineTrials
from cove_lightning.evaluation.engine.series import describe_sampling
from cove_lightning.evaluation.grouping import pool_cells
from cove_lightning.evaluation.measurements import Measurements, SearchFigures, StandardMetrics
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.search.identification import measure_search
from cove_lightning.evaluation.settings import CURVE_FPIRS, METRICS
from cove_lightning.evaluation.standard import all_pairs
from cove_lightning.evaluation.standard.trial_list import TrialList, measure_trial_list


def measure(protocol: Protocol, *, reweight: bool = False, trials: TrialList | None = None) -> Measurements:
    """Measure everything that a report shows. With `reweight`, also what a comparison's intervals need."""
    standard, tail = _standard_metrics(protocol)
    measured = replace(_measure_rules(protocol, tail, reweight), standard=standard)
    if trials is None:
        return measured
    return replace(measured, listed=measure_trial_list(trials, protocol.whole.score, protocol.settings).listed)


def _standard_metrics(protocol: Protocol) -> tuple[StandardMetrics | None, Edges | None]:
    """Return the standard metrics, and the highest-scoring pairs if their pass met every pair that the draws need."""
    # With no FAR in reach, the standard metrics are all that a report can show.
    if not (names := protocol.settings.metrics or (() if protocol.rules else METRICS)):
        return None, None
    whole, collector = protocol.whole, None
    reads_a_graph = protocol.search is not None or not whole.samples_loads
    if reads_a_graph and protocol.settings.split == "random" and not protocol.grouping:
        collector = graph.tail_collector(whole, whole.depths(protocol.rules))
    with progress("Standard metrics", all_pairs.STEPS) as advance:
        return all_pairs.measure_standard(whole, names, advance, collector)


def _measure_rules(protocol: Protocol, tail: Edges | None, reweight: bool) -> Measurements:
    settings, grouping = protocol.settings, protocol.grouping
    # A guarantee for each group survives a change in the groups' shares, which the shift test would flag.
    shift_p_value = None if grouping else _shift_p_value(protocol.whole)
    measured = Measurements(shift_p_value=shift_p_value, searches=_measure_searches(protocol, tail, reweight))
    if not protocol.rules:
        return _add_explanations(protocol, measured, None)
    leads = [settings.cove(far) for far in protocol.reachable]

    def measure_cell(cell: Cell, advance: Callable[[int], None]) -> tuple[Measurements, DrawResults]:
        tally = leads if protocol.population.groups and not grouping else []
        done = run_draws(cell, protocol.rules, measure_far=True, tally=tally, known=tail, advance=advance)
        found = replace(
            measured,
            figures=done.figures(with_variation=True),
            groups=[row for rule, each in done.tallies.items() for row in each.results(rule.far, done.series[rule])],
            sampling=describe_sampling(cell, done.genuine, done.series),
            tied=_has_ties(cell, leads),
            reweighted=reweighting.reweight_tars(done, leads) if reweight else {},
        )
        return found, done

    cells = grouping.cells if grouping else [protocol.whole]
    with progress("Draws", len(cells) * settings.draws) as advance:
        if grouping is None:
            found, done = measure_cell(protocol.whole, advance)
            return _add_explanations(protocol, found, done)
        return _add_explanations(
            protocol, pool_cells(grouping, [measure_cell(cell, advance)[0] for cell in cells]), None
        )


def measure_tar(protocol: Protocol, rules: Sequence[Rule]) -> Measurements:
    """Measure only the TAR of the given rules. No impostor trial is scored."""
    if not (rules := [rule for rule in rules if rule in protocol.rules]):
        return Measurements()
    parts = []
    for cell in protocol.grouping.within.values() if protocol.grouping else [protocol.whole]:
        figures = run_draws(cell, rules, measure_far=False).figures()
        nothing = not any(each.tar.mean for each in figures.values())
        parts.append(Measurements(figures=figures, tied=nothing and _has_ties(cell, rules)))
    return pool_cells(protocol.grouping, parts) if protocol.grouping else parts[0]


def _measure_searches(protocol: Protocol, tail: Edges | None, reweight: bool) -> dict[SearchRule, SearchFigures]:
    if (search := protocol.search) is None:
        return {}
    asked = protocol.settings.fpir or ()
    rules = [
        search.rule(fpir) for fpir in dict.fromkeys((*asked, *(each for each in CURVE_FPIRS if each > min(asked) / 20)))
    ]
    with progress("Galleries", protocol.settings.draws) as advance:
        return measure_search(search, protocol.whole.units, rules, tail, reweight=reweight, advance=advance)


def _add_explanations(protocol: Protocol, measured: Measurements, done: DrawResults | None) -> Measurements:
    """Add the score histograms and the worst pairs. For diagnostics or a FAR over its level, add the tails too."""
    settings, whole, fars = protocol.settings, protocol.whole, protocol.reachable
    genuine = done.genuine if done else GenuineTrials(whole)
    ladder = done.ladder if done else None
    rungs = {rung: None for each in done.series.values() for rung in each.rungs} if done else {}
    if settings.diagnostics and whole.samples_loads:  # wrong labels are looked for among as many samples as can be
        ladder = Ladder(whole, whole.tried, full=True)
        rungs[ladder.trials(0)] = None
    separation, mistakes = explaining.explain(whole, genuine, rungs, protocol.fars)
    measured = replace(measured, separation=separation, mistakes=mistakes, copy_share=genuine.copy_share())
    if not settings.diagnostics:
        rates = {far: measured.figures[settings.cove(far)].far.mean or 0 for far in fars if settings.split != "random"}
        fars = [far for far, rate in rates.items() if rate > protocol.calibrated.level(settings.cove(far))]
    if not fars or not whole.impostor_pairs.any():
        return measured
    ladder = ladder or Ladder(whole, whole.tried)
    if settings.diagnostics:
        found = explaining.diagnose(whole, genuine, ladder, fars)
        return replace(measured, diagnostics=found, zoo_indices={tail.far: tail.zoo_index for tail in found.tails})
    thresholds = {far: ladder.oracle(far) for far in fars}
    zoo_indices = {
        far: explaining.unit_rates(ladder.rung_for_threshold(far, bar), bar)[1] for far, bar in thresholds.items()
    }
    return replace(measured, zoo_indices=zoo_indices)


def _has_ties(cell: Cell, rules: Sequence[Rule]) -> bool:
    """Whether, in the first draw, a long run of equal scores spans the rank at which the strictest FAR cuts."""
    shape = cell.shapes[0]
    budget = min((budget for rule in rules if (budget := rule.budget(shape)) > 0), default=0)
    depth = min(2 * budget + 2, shape.pairs())
    if not 0 < budget < depth:
        return False
    highest = pairs.highest_scores(cell.units[cell.draws[0]], depth)
    return bool(highest[0] == highest[-budget])


def _shift_p_value(cell: Cell) -> float | None:
    """Test whether the calibration and the trial identities differ. Under the random split they cannot."""
    if cell.settings.split == "random":
        return None
    population = cell.population
    parts = [population.representatives(each[: shift.MOST_IDENTITIES]) for each in (cell.calibrating, cell.tried)]
    if not all(population.shape_of(units).pairs() for units in parts):
        return None
    return shift.shift_p_value(cell.units[np.concatenate(parts)], len(parts[0]), cell.settings.seed)
