"""What the second step of `cove match` says of its list, in the terminal and in matches.html."""

from pathlib import Path

import numpy as np

from cove_lightning.cli import console
from cove_lightning.cli.match_files import KeptRows
from cove_lightning.deploy.matching.commitment import Commitment
from cove_lightning.deploy.matching.matching import MatchList
from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import Block, Picture, TableBlock, Text

SHOWN_GROUPS, SHOWN_ROWS, SHOWN_CHARACTERS = 5, 3, 80
_FILES = {
    "matches.csv": "the listed pairs, best first, with both rows' columns",
    "groups.csv": "every row with the number of its group, to merge by",
    "unsure.csv": "the rows that are in no listed pair, with their best candidates",
}


def summary(
    fixed: Commitment, kept: KeptRows, found: MatchList, right: np.ndarray, truth: list[np.ndarray] | None
) -> list[Block]:
    """Return the title, the promise, the count of groups and any advice.

    Args:
        right: Whether each answer said "same".
        truth: For each table, each row's true group, if a table of matches stood in for the review.
    """
    names = " and ".join(f"{Path(table.path).name} ({len(table.ids):,} rows)" for table in kept.tables)
    title = f"Matches between {names}" if kept.tables[1:] else f"Duplicates in {names}"
    sizes = np.bincount(found.groups)
    sizes = sizes[sizes > 1]
    blocks: list[Block] = [Text(title, "title"), Text(found.promise, "lead")]
    if len(sizes):
        blocks.append(Text(f"Groups: {len(sizes):,}, with {sizes.sum():,} rows. The largest has {sizes.max():,}."))
    if unlisted := int(right.sum() - found.reviewed.sum()):
        why = "Each would join rows of which not every pair is confirmed."
        blocks.append(Text(f"Confirmed pairs that are not listed: {unlisted:,}. {why}"))
    if not (kept.tables[1:] or fixed.rule.of_groups):
        blocks.append(Text("This job proposed single pairs and not groups, so only confirmed pairs make its groups."))
    if found.advice:
        blocks.append(Text(console.as_flags(found.advice), "body" if found.cut else "warning"))
    if truth:
        blocks.append(_against(truth, found))
    return blocks


def page_files(
    summary: list[Block], fixed: Commitment, kept: KeptRows, found: MatchList, right: np.ndarray
) -> dict[str, bytes]:
    """Return matches.html and its plot."""
    from cove_lightning.report.render import plots

    confirmed = set(map(tuple, found.pairs[found.reviewed].tolist()))
    is_listed = np.array([fixed.proposals[place] in confirmed for place in fixed.sample])
    shaded = 0 if found.reviewed.all() else found.cut
    title = f"{len(found.pairs):,} of {len(fixed.proposals):,} proposals are listed"
    plot = {"matches.png": plots.review(fixed.places, right, is_listed, shaded, title, len(fixed.proposals))}
    caption = "The answers along the order of the proposals."
    if shaded:
        caption += " The listed pairs that nobody reviewed are from the shaded part."
    files = [[name, holds] for name, holds in _FILES.items() if name != "groups.csv" or not kept.tables[1:]]
    blocks = [
        *summary,
        Picture("matches.png", caption),
        *_largest_groups(kept, found),
        Text("The files beside this page", "heading"),
        TableBlock(["file", "holds"], files, labels=2),
    ]
    return plot | {"matches.html": pages.to_html(blocks, plot).encode()}


def are_true(truth: list[np.ndarray], pairs: np.ndarray) -> np.ndarray:
    """Return whether each pair is a true match, from each table's true groups."""
    return np.asarray(truth[0][pairs[:, 0]] == truth[-1][pairs[:, 1]])


def _largest_groups(kept: KeptRows, found: MatchList) -> list[Block]:
    texts = [text for table in kept.tables for text in table.texts]
    sizes = np.bincount(found.groups)
    rows = []
    for group in np.argsort(-sizes, kind="stable")[: min(SHOWN_GROUPS, int((sizes > 1).sum()))]:
        own = list(dict.fromkeys(texts[row][:SHOWN_CHARACTERS] for row in np.flatnonzero(found.groups == group)))
        shown = " | ".join(own[:SHOWN_ROWS]) + (f" | and {len(own) - SHOWN_ROWS:,} more" if own[SHOWN_ROWS:] else "")
        rows.append([str(group + 1), shown, f"{sizes[group]:,}"])
    table = TableBlock(["group", "its distinct texts or files", "rows"], rows, labels=2)
    return [Text("The largest groups", "heading"), table] if rows else []


def _against(truth: list[np.ndarray], found: MatchList) -> Text:
    """How the list does against a table that knows every match."""
    right = are_true(truth, found.pairs)
    count = int(np.concatenate(truth).max()) + 1
    first, second = (np.bincount(each, minlength=count) for each in (truth[0], truth[-1]))
    true_pairs = first @ second if truth[1:] else first @ (first - 1) // 2
    return Text(
        f"The table of matches stood in for the review. By it, the list has {right.sum():,} of the {true_pairs:,} "
        f"true pairs, and {(~right).sum():,} wrong ones."
    )
