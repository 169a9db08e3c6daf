"""`cove search`."""

from collections.abc import Iterator
from dataclasses import replace
from math import isnan
from pathlib import Path
from typing import Any

from cove_lightning.cli import console, preparing
from cove_lightning.cli.requests import Searching
from cove_lightning.core.feedback import counted
from cove_lightning.core.launch import is_first_rank
from cove_lightning.core.rows import HEADERS, PROBE
from cove_lightning.core.rules.best_score import SEARCH_RULES
from cove_lightning.data.choices import Naming
from cove_lightning.data.loaded import Embeddings
from cove_lightning.data.reading import open_source
from cove_lightning.data.source import Source
from cove_lightning.deploy.gallery.gallery import Gallery
from cove_lightning.deploy.gallery.results import UNREADABLE
from cove_lightning.deploy.gallery.stored import GALLERY
from cove_lightning.report.render import guarantee, pages
from cove_lightning.storage import files, reports


def run(options: Searching) -> int:
    """Write the table of matches, and count them."""
    output, folder = Path(options.output).expanduser(), Path(options.gallery).expanduser()
    files.require_file(output, [folder / name for name in GALLERY.files_in(folder)])
    gallery = Gallery.from_pretrained(options.gallery)
    machine = replace(options.preparation.machine, add_to_cache=False)  # probes must leave no trace in the cache
    preparation = replace(options.preparation, skip_unreadable=True, machine=machine)
    source = open_source(options.data, preparation.reading, Naming.PROBES)
    files.require_file(output, _inputs(source, preparation.reading.labels))
    reports.require_replaceable(output)
    loaders = preparing.fill_caches({"probes": source}, preparation, gallery, probes=PROBE)
    if not is_first_rank():
        return 0

    ours = _matches(gallery, source, loaders["probes"](), options.top_k)
    labels = {HEADERS[name]: each for name, each in source.labels.items() if name != "sample_ids"}
    columns = pages.with_columns(ours, source.columns or labels)
    reports.write_table(output, pages.to_csv(list(columns), zip(*columns.values(), strict=True)))
    # The table itself may be going to standard output.
    rule = SEARCH_RULES[gallery.calibrated_on](gallery.fpir, gallery.confidence)
    console.say("\n- ".join(each.text for each in guarantee.search_promise(rule)))
    matched, left_out = len(source) - ours["match"].count(None), ours["p_value"].count(None)
    unsearched = f" Probes that were not searched: {left_out:,}. The column reason says why." if left_out else ""
    console.say(f"Matched {matched:,} of {counted(len(source), 'probe')}.{unsearched} Saved {options.output}.")
    return 0


def _matches(gallery: Gallery, source: Source, readable: Source, top_k: int) -> dict[str, list[Any]]:
    """The columns of the results, with a row for every probe of the source."""
    found = gallery.search(Embeddings(readable), top_k=top_k)
    ranked = [f"{name}_{rank}" for rank in range(1, min(top_k, len(gallery)) + 1) for name in ("candidate", "score")]
    columns: dict[str, list[Any]] = {name: [None] * len(source) for name in ("match", "p_value", "reason", *ranked)}
    columns["reason"] = [UNREADABLE] * len(source)
    answers = zip(found.identities, found.p_values.tolist(), found.reasons, found.candidates, strict=True)
    for row, (match, p_value, reason, near) in zip(readable.origins or range(len(source)), answers, strict=True):
        listed = (cell for each in near for cell in (each.identity, round(each.score, 6)))
        for column, cell in zip(
            columns.values(), (match, None if isnan(p_value) else p_value, reason, *listed), strict=False
        ):
            column[row] = cell
    return {"probe": list(source.names)} | columns


def _inputs(source: Source, labels: str | None) -> Iterator[str | Path | None]:
    """The source, and the files that it holds or leads to."""
    path = Path(source.name).expanduser()
    yield from (path, labels, *(path.parent / name for name in source.files))
    if path.is_dir():
        yield from (path / name for name in source.names)
    elif path.suffix.lower() in (".ark", ".scp"):
        yield from (*path.parent.glob("*.ark"), path.with_name("utt2spk"))
