"""What a report says of the standard metrics, over all pairs and on a trial list."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

from cove_lightning.report.records import Findings, MetricCounts, Setup
from cove_lightning.report.render.elements import Block, Picture, TableBlock, Text, far_text, number

ALL_PAIRS = "The standard metrics, with no guarantee"
LISTED = "The listed trials, with no guarantee"
_NAMES = {"eer": "EER", "min_dcf": "minDCF", "map": "mAP", "map_at_r": "MAP@R", "accuracy": "accuracy"}
_MEANINGS = {
    "eer": "equal error rate: the rate where misses and false accepts are equally common",
    "min_dcf": "the least cost of errors, where 1 is that of ignoring the scores (target prior {target_prior:g}, "
    "miss cost {miss_cost:g}, false-accept cost {false_accept_cost:g})",
    "rank1": "queries whose highest-scoring reference is a true match",
    "map": "mean average precision: 100% if every query's true matches all rank first",
    "map_at_r": "the same within the first R references of a query that has R true matches",
    "accuracy": "right decisions in each fold, at the best threshold of the other folds",
}
_RECALL = "queries with a true match among their k highest-scoring references, or Recall@k"
CMC = Picture("report-cmc.png", "The CMC curve: the share of queries with a true match among their first k references.")
_PLAIN_TAR = "true matches accepted by the best threshold that keeps this false-accept rate on these same pairs"


def name_of(key: str) -> str:
    """A figure's name on a page.

    >>> name_of("eer"), name_of("tar_far_1p5e_4")
    ('EER', 'plain TAR at FAR 1.5e-4')
    """
    if not key.startswith("tar_far_"):
        return _NAMES.get(key, key.replace("rank", "Rank-"))
    far = float(key.removeprefix("tar_far_").replace("p", ".").replace("_", "-"))
    return f"plain TAR at FAR {far_text(far)}"


def value_text(key: str, value: float | None) -> str:
    """A figure as its field prints it."""
    return number(value, ".4f" if key == "min_dcf" else ".2%")


def metric_blocks(reports: Mapping[str, Findings]) -> Iterator[Block]:
    """A table for all pairs and one for the listed trials, where they exist, with a column for each named report."""
    first = next(iter(reports.values()))
    if first.metric_counts:
        yield Text(ALL_PAIRS, "heading")
        yield _table({name: each.metrics for name, each in reports.items()}, first.settings)
        yield Text(_all_pairs_note(first.metric_counts, first.metrics), "note")
    if listed := first.trials:
        yield Text(LISTED, "heading")
        yield _table({name: each.trials.metrics for name, each in reports.items() if each.trials}, first.settings)
        yield Text(
            f"The list has {listed.genuine_pairs:,} true matches and {listed.impostor_pairs:,} pairs of different "
            "identities. A fixed list is not a random draw, so it plays no part in any other figure of the report.",
            "note",
        )
        if listed.folds and len(reports) == 1:
            error = f"{listed.accuracy_error:.2%}"
            yield Text(f"The accuracy is the mean of {listed.folds:,} folds, with a standard error of {error}.", "note")


def _all_pairs_note(counts: MetricCounts, values: Mapping[str, float]) -> str:
    part = "They are exact."
    if counts.share_of_queries < 1:
        part = f"They are estimates from a random {counts.share_of_queries:.1%} of the queries, as the data is large."
    ranked = ""
    if any(key.startswith(("rank", "map")) for key in values):
        ranked = f", and rank {counts.references:,} references for each of {counts.queries:,} queries"
    return (
        f"These describe this data, and promise nothing about other data. They count {counts.genuine_pairs:,} true "
        f"matches and {counts.impostor_pairs:,} pairs of different identities{ranked}. {part}"
    )


def _table(columns: Mapping[str, Mapping[str, float]], settings: Setup) -> TableBlock:
    """A row for each figure. A single column leaves room to say what each is, once."""
    keys = dict.fromkeys(key for own in columns.values() for key in own)
    rows = [[name_of(key), *(value_text(key, own.get(key)) for own in columns.values())] for key in keys]
    if len(columns) > 1:
        return TableBlock(["figure", *columns], rows)
    explained = set()
    for key, row in zip(keys, rows, strict=True):
        otherwise = _PLAIN_TAR if key.startswith("tar_far_") else _RECALL if key.startswith("rank") else ""
        meaning = _MEANINGS.get(key, otherwise).format(**asdict(settings))
        row.append("" if meaning in explained else meaning)
        explained.add(meaning)
    return TableBlock(["figure", *columns, "what it is"], rows, labels=3)
