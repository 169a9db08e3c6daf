"""`cove enroll`."""

from collections import Counter
from dataclasses import fields, replace
from functools import partial
from pathlib import Path, PurePosixPath

from cove_lightning.cli import console, preparing
from cove_lightning.cli.preparing import rehearse
from cove_lightning.cli.requests import Enrolling
from cove_lightning.core import feedback
from cove_lightning.core.labels import tidy_label
from cove_lightning.core.launch import is_first_rank
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.core.rules.best_score import SEARCH_RULES
from cove_lightning.core.scoring.exact import SAME_SAMPLE_COSINE
from cove_lightning.core.scoring.scores import Score, Whitened
from cove_lightning.core.warning_classes import warn
from cove_lightning.data import reading
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.loaded import Embeddings
from cove_lightning.data.source import Source
from cove_lightning.data.tables import table_files
from cove_lightning.deploy.gallery.calibration import shortfall
from cove_lightning.deploy.gallery.gallery import Gallery
from cove_lightning.deploy.gallery.stored import GALLERY, holds_gallery
from cove_lightning.report.render import guarantee
from cove_lightning.report.render.elements import Block, TableBlock, Text, rate_text
from cove_lightning.storage import folders

SHOWN_PAIRS = 10
_COSINE_SCORES = (Score.name, Whitened.name)
_OF_A_NEW_GALLERY = ("fpir", "confidence", "score", "cohort_top_k", "seed", "check_overlap")
_OF_A_CHANGE = (
    "output",
    "add",
    "unsearched",
    "remove",
    "merge",
    "into",
    "preparation",
    "reference_encoding",
    "identity_per_row",
)
# The first option of each pair does nothing without the second.
_NEEDS = {
    "matches": "calibration",
    "unmatched_are_strangers": "calibration",
    "match_columns": "matches",
    "into": "merge",
    "unsearched": "add",
}


def run(options: Enrolling) -> int:
    """Save or change a gallery, and say what it promises."""
    for name, other in _NEEDS.items():
        if getattr(options, name) and getattr(options, other) is None:
            raise ValueError(f"`{name}` has no effect without `{other}`. Give that too, or leave it out.")
    output = Path(options.output).expanduser()
    is_change = options.add is not None or options.remove or options.merge
    if (gallery := _change(options, output) if is_change else _new(options, output)) is None:
        return 0
    if not is_change:  # saving takes the most memory, and by now nothing but the gallery is held
        gallery.save_pretrained(output, replace=options.replace)
    console.show(_describe(gallery))
    if options.matches:
        console.say("The known matches must be a random part of all matches, and not the easy ones.")
    console.say(f"Saved the gallery in {options.output}.")
    return 0


def _new(options: Enrolling, output: Path) -> Gallery | None:
    if options.data is None:
        raise ValueError("Give what to enrol as `data`. To change a saved gallery, give `add`, `remove` or `merge`.")
    named = (Path(each).expanduser().resolve() for each in (options.data, options.calibration, options.cohort) if each)
    if repeated := [path for path, count in Counter(named).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is given twice. `data`, `calibration` and `cohort` must be different samples.")
    folders.require_free(output, [GALLERY.manifest_file], GALLERY.files_in)
    if holds_gallery(output) and not options.replace:
        raise ValueError(
            f"{output} holds a gallery, and `data` would make a new one in its place. To enrol more in it, give the "
            "data as `add`. To start again, set `replace=True`, or choose another `output`."
        )
    sources = {"embeddings": _to_enrol(options.data, options)[0]}
    if options.calibration is not None:
        sources["calibration"] = _to_calibrate_on(options.calibration, sources["embeddings"], options)
    if options.cohort is not None:
        sources["cohort"] = reading.read_cohort(options.cohort, options.preparation.reading)
    passed = {name: getattr(options, name) for name in _OF_A_NEW_GALLERY}
    build = partial(Gallery, **{name: value for name, value in passed.items() if value is not None})
    rehearse(build, sources)
    loaded = preparing.embedded(sources, options.preparation, embeddings=REFERENCE, calibration=PROBE)
    return build(**loaded) if loaded else None


def _change(options: Enrolling, output: Path) -> Gallery | None:
    of_a_new_one = [each.name for each in fields(options) if each.name not in _OF_A_CHANGE]
    if given := [name for name in of_a_new_one if getattr(options, name) != getattr(Enrolling, name)]:
        raise ValueError(
            f"`{given[0]}` belongs to a new gallery, and `add`, `remove` and `merge` change a saved one. Leave it out."
        )
    if chosen := preparing.chosen_options(options.preparation.model):
        raise ValueError(f"`{chosen[0]}` cannot be chosen, since the gallery records its encoder. Leave it out.")
    if not (output / GALLERY.manifest_file).is_file():
        raise ValueError(f"There is no gallery in {output} to change. Name its folder as `output`.")

    def change(gallery: Gallery, added: Embeddings | None = None) -> None:
        if options.remove:
            gallery.remove(options.remove)
        if options.merge:
            gallery.merge(options.merge, into=options.into)
        if added is not None:
            if is_per_row:
                added["identities"] = _new_names(gallery, added)
            if again := len(set(added["identities"]).intersection(gallery.identities)):
                feedback.say(f"Identities that were enrolled already, and get more samples: {again:,}.")
            gallery.add(added, unsearched=options.unsearched)

    loaded = {}
    if options.add is not None:
        # Embedding may take hours, during which others must be free to change the gallery.
        source, is_per_row = _to_enrol(options.add, options)
        sources, before = {"added": source}, None
        if not sources["added"].is_embedded:
            before = Gallery.from_pretrained(output)
            rehearse(partial(change, before), sources, before)
        loaded = preparing.embedded(sources, options.preparation, before, added=REFERENCE)
    if not is_first_rank():
        return None
    with Gallery.editing(output) as gallery:
        change(gallery, **loaded)
    merged = f" Names merged: {len(set(options.merge)):,}." if options.merge else ""
    count = len(loaded["added"]["embeddings"]) if loaded else 0
    console.say(f"Identities removed: {len(set(options.remove or ())):,}.{merged} Samples added: {count:,}.")
    return gallery


def _new_names(gallery: Gallery, added: Embeddings) -> list[str]:
    """Names for rows that are each a new identity. A row that was added before keeps the name that it got then."""
    names = added["identities"]
    unused = gallery.unused_names(names)
    if unused == names or gallery.score not in _COSINE_SCORES:
        return unused
    with preparing.silently():
        found = gallery.search(added if "sides" not in added else added["embeddings"]).candidates
    return [
        near[0].identity if near and near[0].score > SAME_SAMPLE_COSINE and near[0].identity.startswith(name) else new
        for name, new, near in zip(names, unused, found, strict=True)
    ]


def _to_enrol(name: str, options: Enrolling) -> tuple[Source, bool]:
    """The rows to enrol, named by their identities or else their ids or files; and whether each is a new identity."""
    given = options.preparation.reading
    choices = replace(given, id_column=given.id_column[-1:], encoding=options.reference_encoding or given.encoding)
    source = reading.open_source(name, choices, Naming.CATALOGUE)
    names = source.labels.get("identities") or source.ids
    if not names and not options.identity_per_row:
        raise ValueError(
            f"{name} has no names for its samples. Give it a column identity or id, or name one as "
            f"`identity_column`; for an npy file, give `labels`. {preparing.IDENTITY_PER_ROW}"
        )
    is_per_row = options.identity_per_row and "identities" not in source.labels
    if options.identity_per_row and not is_per_row:
        warn(f"`identity_per_row` has no effect, since {name} has names for its samples.")
    if "identities" not in source.labels and source.description["kind"] == "folder":
        names = [tidy_label(PurePosixPath(each).stem) for each in names]
    named = source.with_labels(identities=names) if names else source.with_identity_per_row()
    return reading.selected(named, choices), is_per_row


def _to_calibrate_on(name: str, enrolled: Source, options: Enrolling) -> Source:
    given, path = options.preparation.reading, Path(name).expanduser()
    # Only a table of matches needs it to have the column of ids.
    has_ids = options.matches or (
        table_files.is_table(path) and table_files.first_column(path, given.id_column[:1], given)
    )
    choices = replace(given, labels=None, id_column=given.id_column[:1] if has_ids else Choices.id_column)
    source = reading.open_source(name, choices, Naming.CATALOGUE)
    if options.matches:
        from cove_lightning.data.tables.match_tables import matched_probes

        of_matches = replace(given, match_columns=options.match_columns)
        source = matched_probes(source, enrolled, options.matches, of_matches, options.unmatched_are_strangers)
    elif "identities" in source.labels:
        source = reading.selected(source, choices)
    elif options.unmatched_are_strangers:
        source = source.with_identity_per_row()
        # The enrolled rows may be named after a file of the same name.
        if not set(enrolled.labels["identities"]).isdisjoint(names := source.labels["identities"]):
            source = source.with_labels(identities=[f"{each} (calibration)" for each in names])
    else:
        raise ValueError(
            f"{name} has no identities. Add them, or give `matches`; if none of them "
            "is enrolled, set `unmatched_are_strangers=True`."
        )
    # A gallery has no use for the references, so they are not embedded, nor for the other columns.
    source = source.without_references() or source
    return replace(
        source, labels={key: each for key, each in source.labels.items() if key not in ("groups", "sessions")}
    )


def _describe(gallery: Gallery) -> list[Block]:
    rule = SEARCH_RULES[gallery.calibrated_on](gallery.fpir, gallery.confidence)
    title = Text(
        f"Enrolled identities: {len(gallery):,}. Calibrated on {gallery.num_calibration:,} {rule.calibrates_on}.",
        "title",
    )
    if reason := shortfall(rule, gallery.num_calibration):
        return [title, Text(f"{console.as_flags(reason)} Until then, nothing is matched.", "warning")]
    pairs, overlap = gallery.threshold_pairs(), gallery.overlap
    shown = list(enumerate(pairs, 1))
    shown = shown if len(shown) <= SHOWN_PAIRS else [*shown[: SHOWN_PAIRS - 1], shown[-1]]
    rows = [[each.identity, each.nearest, f"{each.score:.4f}", f"{rank:,}"] for rank, each in shown]
    return [
        title,
        *guarantee.search_promise(rule),
        Text(console.as_flags(str(overlap)), "warning" if overlap else "body"),
        Text("The pairs that set the threshold", "heading"),
        TableBlock(["identity", "nearest other", "score", "rank"], rows, labels=2),
        Text(
            f"A match must beat the last of these scores, which gives a level of {rate_text(gallery.level)}. If a pair "
            "is one thing under two names, give both to --merge, and more probes will be matched.",
            "note",
        ),
    ]
