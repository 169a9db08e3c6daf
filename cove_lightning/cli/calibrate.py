"""`cove calibrate`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cove_lightning.cli import console, preparing
from cove_lightning.cli.preparing import rehearse
from cove_lightning.cli.requests import Calibrating
from cove_lightning.core.budgets import Guarantee
from cove_lightning.core.scoring.scores import Whitened
from cove_lightning.data import reading
from cove_lightning.data.choices import Naming
from cove_lightning.data.source import Source
from cove_lightning.deploy import threshold
from cove_lightning.deploy.saved_units import ROLES
from cove_lightning.deploy.verifier.cells import Reach
from cove_lightning.deploy.verifier.choosing import HELD_BACK
from cove_lightning.deploy.verifier.promise import VERIFIER
from cove_lightning.deploy.verifier.verifier import Verifier
from cove_lightning.evaluation.settings import DEFAULT_FARS
from cove_lightning.report.render import guarantee
from cove_lightning.report.render.elements import MISSING, Block, TableBlock, Text, count_text, far_text, rate_text
from cove_lightning.storage import folders

LEVEL = "The level bounds the mean FAR, and can be well under the FAR that you ask for."
FIXED_THRESHOLD = "The verifier needs no fixed threshold. That is for systems that only compare cosines."
PER_GROUP = "The FAR is kept over all impostors. To keep it within each group, at some cost in TAR, set --per-group."
GROUP_DRAWS = 20
_PASSED_ON = (
    "seed",
    "template_size",
    "per_group",
    "hold_back",
    "score",
    "cohort",
    "cohort_top_k",
    "confidence",
    "rule",
    "check_overlap",
)


def run(options: Calibrating) -> int:
    """Save a verifier, and say what it can promise."""
    if options.data is None:
        raise ValueError("Give the identities to calibrate on as `data`.")
    output = Path(options.output).expanduser()
    if (output / ROLES).resolve() in (
        Path(str(each)).expanduser().resolve() for each in (options.data, options.cohort)
    ):
        raise ValueError(f"The verifier's {ROLES} would replace the data in {output}. Choose another `output`.")
    folders.require_free(output, [VERIFIER.manifest_file, ROLES], VERIFIER.files_in)
    passed = {name: getattr(options, name) for name in _PASSED_ON}
    if options.far and len(options.far) == 1:  # a single FAR is remembered, and several only describe the verifier
        passed["far"] = options.far[0]
    calibrate = partial(Verifier.from_samples, **passed)
    sources = {"embeddings": _read(options.data, options)}
    if isinstance(options.cohort, str):
        sources["cohort"] = reading.read_cohort(options.cohort, options.preparation.reading)
    rehearse(calibrate, sources)
    if not (loaded := preparing.embedded(sources, options.preparation)):
        return 0

    verifier = calibrate(**loaded)
    verifier.save_pretrained(output, with_roles=True)
    console.show([*_describe(verifier, options), *_worst_group(verifier, loaded, options)])
    console.say(f"Saved the verifier in {output}. {ROLES} lists each identity's role, and is never pushed.")
    if promise := verifier.promise:
        no_far = ", so cove verify needs no FAR" if promise.far else ""
        console.say(f"It remembers its promise of {promise}, by the rule {promise.rule}{no_far}.")
    return 0


def _read(name: str, options: Calibrating) -> Source:
    read = partial(reading.read_source, name, options.preparation.reading)
    if options.identity_per_row:
        if "identities" in (source := read(Naming.CATALOGUE)).labels:
            raise ValueError(f"{name} has identities of its own. Leave `identity_per_row` out.")
        return source.with_identity_per_row()
    try:
        return read()
    except ValueError as error:
        is_unlabelled = False
        with suppress(ValueError, OSError), preparing.silently():
            is_unlabelled = "identities" not in read(Naming.CATALOGUE).labels
        if is_unlabelled:
            raise ValueError(f"{error} {preparing.IDENTITY_PER_ROW}") from None
        raise


def _describe(verifier: Verifier, options: Calibrating) -> list[Block]:
    cells: list[Any] = [(name, name) for name in verifier.groups] or [None]

    def reaches(far: float) -> list[Reach]:
        return [verifier.reach(far=far, groups=cell) for cell in cells]

    by_far = list(map(reaches, options.far or DEFAULT_FARS))
    if not options.far:
        by_far = [row for row in by_far if any(each.level for each in row)] or by_far[:1]
    counts = ", ".join(f"{len(identities):,} {role}" for role, identities in verifier.roles.items())
    held = "Those held back may be enrolled." if HELD_BACK in verifier.roles else "Use --hold-back to keep some out."
    return [
        Text(f"Identities: {counts}.", "title"),
        _by_group(verifier, by_far) if verifier.groups else _by_far(verifier, by_far, options.gallery_size),
        guarantee.promise(verifier.num_calibration, options.confidence, per_group=options.per_group),
        Text(LEVEL if verifier.groups else f"{LEVEL} {FIXED_THRESHOLD}", "note"),
        *guarantee.layout(two_sided=verifier.two_sided, template_size=verifier.template_size),
        *([] if verifier.overlap is None else [Text(str(verifier.overlap))]),
        Text(f"Calibration and cohort identities must not be enrolled. {held}"),
    ]


def _worst_group(verifier: Verifier, loaded: dict[str, Any], options: Calibrating) -> list[Text]:
    """For groups that share one calibration set, how far over the FAR an evaluation finds the worst of them."""
    if verifier.groups or "groups" not in loaded["embeddings"]:
        return []
    from cove_lightning.evaluation.api import evaluate

    settings = {
        name: getattr(options, name) for name in ("score", "cohort_top_k", "template_size", "confidence", "seed")
    }
    settings["cohort"] = loaded.get("cohort", options.cohort)
    rows = {name: each for name, each in loaded["embeddings"].items() if name != "trials"}
    # An evaluation calibrates on half of the identities, and may reach only a looser FAR.
    for fars in (options.far, None) if options.far else (None,):
        with suppress(ValueError), preparing.silently():
            report = evaluate(**rows, **settings, far=fars, draws=GROUP_DRAWS, rules=(), check_overlap=False)
            if measured := [row for row in report.groups if row.within_far is not None]:
                worst = max(measured, key=lambda row: (row.within_far or 0) / row.far)
                rate = f"{rate_text(worst.within_far)} where the FAR is {far_text(worst.far)}"
                return [Text(f"The worst group is {worst.group}: its own impostors pass at {rate}. {PER_GROUP}")]
    return [Text(f"There are too few identities to find the worst group. {PER_GROUP}")]


def _by_far(verifier: Verifier, by_far: list[list[Reach]], gallery: int | None) -> TableBlock:
    rows = []
    for (reach,) in by_far:
        level = rate_text(reach.level) if reach.level else f"needs {reach.identities_needed:,} identities"
        accepts = f"up to {count_text((gallery or 0) * reach.far)}" if reach.level else MISSING
        rows.append([far_text(reach.far), level, _fixed_threshold(verifier, reach), *([accepts] if gallery else [])])
    return TableBlock(
        ["FAR", "COVE's level", "optional fixed threshold", *(["false accepts per query"] if gallery else [])], rows
    )


def _fixed_threshold(verifier: Verifier, reach: Reach) -> str:
    if verifier.score == Whitened.name:
        return "none under this score"
    needed = partial(threshold.identities_needed, Guarantee(reach.far, reach.confidence), verifier.two_sided)
    try:
        with preparing.silently():
            text = threshold.rounded_up(verifier.cosine_threshold(far=reach.far, confidence=reach.confidence))
    except ValueError:
        return f"needs {needed():,} identities"
    steady = needed(threshold.STEADY_PAIRS)
    return text if verifier.num_calibration >= steady else f"{text} (unstable under {steady:,} identities)"


def _by_group(verifier: Verifier, by_far: list[list[Reach]]) -> TableBlock:
    rows = [
        [name, f"{own[0].num_calibration:,}"]
        + [rate_text(each.level) if each.level else f"needs {each.identities_needed:,}" for each in own]
        for name, *own in zip(verifier.groups, *by_far, strict=True)
    ]
    return TableBlock(["group", "identities", *(f"level at {far_text(row[0].far)}" for row in by_far)], rows)
