"""The paper's experiments, on real data and on the hub model. It takes the data and encoder options of cove evaluate:

python benchmarks/paper.py --data omniglot --identity-depth 2 --draws 500 --output paper
"""

import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.figure import Figure
from measuring import table

from cove_lightning import evaluate, hub_model, sweep
from cove_lightning.cli.parser import parse
from cove_lightning.cli.runs import PreparedRun
from cove_lightning.core.rules import RULES

FARS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
SIZES = (30, 100, 300, 1000)
QUICK_RULES = [rule for rule in RULES if rule not in ("bootstrap", "cove_capped")]
SCORES, SHIFT_SEEDS = ("cosine", "csls", "snorm"), 10


def cells(reports):
    """For each calibration size and FAR in reach, its rows by rule."""
    return [
        {row.rule: row for row in report.results if row.far == far}
        for report in reports
        for far in FARS
        if report.result(far).reachable
    ]


def ratio(row):
    return row.measured_far / row.level


def span(values, form=".2f"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})" if values else "-"


def validity(grid, axes):
    rows = [cell["cove"] for cell in grid]
    axes.errorbar(
        [row.level for row in rows],
        list(map(ratio, rows)),
        [2 * row.measured_far_error / row.level for row in rows],
        fmt="o",
    )
    axes.axhline(1, color="grey")
    axes.set(title="Validity", xscale="log", xlabel="level", ylabel="COVE's FAR / level, two errors")
    yield "COVE's FAR / level", span(list(map(ratio, rows)))
    yield "draws over the level", span([row.share_over_level for row in rows], ".0%")


def power(grid, axes):
    for rule in ("cove", "u_conformal", "disjoint"):
        axes.scatter([cell["oracle"].tar for cell in grid], [cell[rule].tar for cell in grid], label=rule)
    axes.axline((0, 0), slope=1, color="grey")
    axes.set(title="Power", xlabel="oracle's TAR", ylabel="TAR")
    alone = [cell for cell in grid if cell["u_conformal"].tar == cell["disjoint"].tar == 0 < cell["oracle"].tar]
    yield (
        "COVE's TAR / oracle's, where valid thresholds accept nothing",
        span([cell["cove"].tar / cell["oracle"].tar for cell in alone], ".0%"),
    )


def pair_rules(grid, axes):
    for rule in ("quantile", "pair_conformal", "cove"):
        over = [cell[rule].measured_far / cell[rule].far for cell in grid]
        axes.scatter([cell[rule].budget for cell in grid], over, label=rule)
        yield f"`{rule}`: largest FAR / far", f"{max(over):.2f}"
    axes.axhline(1, color="grey")
    axes.set(title="Pair-based rules", xscale="log", xlabel="rank budget", ylabel="FAR / far")
    yield "`binomial`: most draws over far", f"{max(cell['binomial'].share_over_far for cell in grid):.0%}"


def table_one(run):
    report = run(num_calibration=60, far=1e-3, rules="all")
    cove, oracle, quantile, bootstrap = (
        report.result(1e-3, rule) for rule in ("cove", "oracle", "quantile", "bootstrap")
    )
    yield "m = 60, 1e-3: FAR / level", f"{ratio(cove):.2f} ± {1.96 * cove.measured_far_error / cove.level:.2f}"
    yield "m = 60, 1e-3: TAR of COVE, oracle, `bootstrap`", f"{cove.tar:.3f}, {oracle.tar:.3f}, {bootstrap.tar:.3f}"
    yield "m = 60, 1e-3: `quantile` FAR / far", f"{quantile.measured_far / 1e-3:.1f}"
    yield "m = 60, 1e-3: `bootstrap` draws over far", f"{bootstrap.share_over_far:.0%}"


def hub_load(run, axes):
    loose, strict = run(far=(1e-2, 1e-4), diagnostics=True).diagnostics.tails
    kept = {row.load: row.accepted for row in strict.acceptance_by_load}
    axes.bar([("0", "1", "2", "3 or more")[load] for load in kept], kept.values())
    axes.set(title="Hub load at 1e-4", xlabel="hub load", ylabel="share of the oracle's accepts kept")
    yield "zoo index at 1e-2, 1e-4", f"{loose.zoo_index:.1f}, {strict.zoo_index:.1f}"
    yield (
        "kept at hub load 0, and 3 or more (1e-4)",
        ", ".join(f"{kept[load]:.0%}" if load in kept else "-" for load in (0, 3)),
    )


def cohort_scores(run, axes):
    tars = {
        score: [cell["cove"].tar for cell in cells([run(far=FARS, score=score, cohort=0.2, rules="cove")])]
        for score in SCORES
    }
    for score, values in tars.items():
        axes.plot(FARS[: len(values)], values, "o-", label=score)
    axes.set(title="Cohort scores", xscale="log", xlabel="far", ylabel="COVE's TAR")
    for score in SCORES[1:]:
        yield (
            f"`{score}` TAR / `cosine` TAR",
            span([each / plain for each, plain in zip(tars[score], tars["cosine"], strict=True) if plain]),
        )


def shift(splits, axes):
    reports = [split(far=1e-3, num_calibration=100, rules="cove", seed=seed) for seed, split in enumerate(splits)]
    ratios = [ratio(report.result(1e-3)) for report in reports]
    axes.scatter([report.shift_p_value for report in reports], ratios)
    axes.axhline(1, color="grey")
    axes.set(title="Shift", xscale="log", yscale="log", xlabel="p-value of the shift test", ylabel="FAR / level")
    yield "FAR / level under shift (m = 100, 1e-3)", span(ratios)
    yield "shift test at p <= 0.05", f"{sum(report.shift_p_value <= 0.05 for report in reports)} of {len(reports)}"


def experiments(name, embeddings, identities, splits, common, folder):
    figure = Figure((14, 7.5), layout="constrained")
    panels, run = figure.subplots(2, 3).ravel(), partial(evaluate, embeddings, identities, **common)
    sizes = [size for size in SIZES if size < 0.7 * len(set(identities))]
    grid = cells(sweep(embeddings, identities, num_calibration=sizes, far=FARS, rules=QUICK_RULES, **common))
    found = [*validity(grid, panels[0]), *power(grid, panels[1]), *pair_rules(grid, panels[2]), *table_one(run)]
    found += [*hub_load(run, panels[3]), *cohort_scores(run, panels[4]), *(shift(splits, panels[5]) if splits else ())]
    for axes in panels:
        axes.set_visible(axes.has_data())
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    figure.savefig(folder / f"{name.replace(' ', '-').replace('%', '')}.png", dpi=90)
    return dict(found)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "At FAR|The trial identities")  # the shifts are made on purpose
    options = parse("evaluate", sys.argv[1:])
    run, folder = options.planned[0], Path(options.output)
    data, draws = PreparedRun(run).embed().load().inputs.rows.embeddings, run.settings.draws
    folder.mkdir(parents=True, exist_ok=True)
    real = {"sample_ids": data.sample_ids, "draws": draws}
    by_group = partial(evaluate, data.vectors, data.identities, groups=data.groups, split="group", **real)
    columns = {
        "real data": experiments(
            "real data", data.vectors, data.identities, [by_group] * SHIFT_SEEDS if data.groups else [], real, folder
        )
    }
    for share in (0, 0.01, 0.03):
        # The shift here is from a population without hubs to this one, so at 0% there is none.
        pools = [
            (hub_model(hub_share=share, seed=seed), hub_model(hub_share=0, seed=100 + seed))
            for seed in range(SHIFT_SEEDS)
        ]
        splits = [
            partial(evaluate, *tried, split="fixed", calibration=(own, np.negative(labels) - 1), draws=draws)
            for tried, (own, labels) in pools
        ]
        name = f"{share:.0%} hubs"
        columns[name] = experiments(name, *pools[0][0], splits, {"draws": draws}, folder)
    table(
        ["median (range)", *columns],
        ([label, *(column.get(label, "-") for column in columns.values())] for label in columns[name]),
    )
