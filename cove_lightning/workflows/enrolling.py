"""From data to a saved gallery, and changes to a saved one."""

import warnings
from collections import Counter
from dataclasses import fields
from itertools import repeat
from pathlib import Path
from typing import Any

from cove_lightning.core import options
from cove_lightning.core.rows import Rows
from cove_lightning.core.scores import needs_cohort
from cove_lightning.gallery.calibration import require_strangers
from cove_lightning.gallery.gallery import Gallery, require_room
from cove_lightning.gallery.stored import GALLERY
from cove_lightning.storage import folders
from cove_lightning.verifier import choosing
from cove_lightning.verifier.cohort import Cohort
from cove_lightning.workflows.entries import require_use_of_model
from cove_lightning.workflows.entry_requests import Enrolling
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank
from cove_lightning.workflows.gallery_sources import Named, as_cohort, to_calibrate_on, to_enrol
from cove_lightning.workflows.inputs import require_same_encoder
from cove_lightning.workflows.recorded import encoder_for
from cove_lightning.workflows.requests import RECORDED, Embedding, Model

DEFAULT_FPIR = 0.01
_OF_A_CHANGE = ("output", "add", "remove", "merge", "into", "embedding")


def enroll(request: Enrolling, feedback: Feedback = SILENT) -> Gallery | None:
    """Save a new gallery, or change the saved one. Only the first rank gets the result."""
    if request.into is not None and not request.merge:
        raise ValueError("`into` has no effect without `merge`. Give that too, or leave it out.")
    if request.add is not None or request.remove or request.merge:
        return _change(request, feedback)
    if request.data is None:
        raise ValueError("Give what to enrol as `data`. To change a saved gallery, give `add`, `remove` or `merge`.")
    _check(request)
    output = Path(request.output).expanduser()
    folders.require_free(output, [GALLERY.manifest_file], GALLERY.files_in)
    # Saving takes the most memory, and by then nothing but the gallery is held.
    if (gallery := _new(request, request.data, feedback)) is not None:
        gallery.save_pretrained(output)
    return gallery


def _new(request: Enrolling, name: str, feedback: Feedback) -> Gallery | None:
    enrolled = to_enrol(name, request)
    roles = {"enrolled": enrolled}
    if request.calibration is not None:
        roles["calibration"] = to_calibrate_on(request, request.calibration, enrolled, feedback)
    if request.cohort is not None:
        roles["cohort"] = as_cohort(request.cohort, request)
    _require_usable(request, roles)

    sources = [each.source for each in roles.values()]
    require_use_of_model(sources, request.embedding)
    recorded = next((source.encoder for source in sources if source.encoder), None)
    get_encoder = encoder_for(recorded, request.embedding) if recorded else None
    if recorded:
        _require_no_model_options(request.embedding, "the saved embeddings record their encoder")
    for each in roles.values():
        if (model := each.source.embed(each.side, get_encoder, feedback)) is not None:
            get_encoder = repeat(model).__next__  # the other sources need not load it again
    if not is_first_rank():
        return None

    rows = {}
    for role, each in roles.items():
        rows[role], encoder = each.load(recorded)
        recorded = recorded or encoder
    return _built(request, rows, recorded, feedback)


def _check(request: Enrolling) -> None:
    needs = {"matches": "calibration", "unmatched_are_strangers": "calibration", "match_columns": "matches"}
    for name, other in needs.items():
        if getattr(request, name) and getattr(request, other) is None:
            raise ValueError(f"`{name}` has no effect without `{other}`. Give that too, or leave it out.")
    if needs_cohort(request.score) != (request.cohort is not None):
        raise ValueError(
            f"The {request.score} score needs samples of other identities. Give them as `cohort`."
            if request.cohort is None
            else f"The {request.score} score takes no `cohort`. Choose csls or snorm, or leave it out."
        )
    options.cohort_top_k(request.score, request.cohort_top_k)
    named = (Path(each).expanduser().resolve() for each in (request.data, request.calibration, request.cohort) if each)
    if repeated := [path for path, count in Counter(named).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is given twice. `data`, `calibration` and `cohort` must be other samples.")


def _require_usable(request: Enrolling, roles: dict[str, Named]) -> None:
    """Refuse what the labels decide, before anything is embedded."""
    used = {role: each.used for role, each in roles.items()}
    require_room(options.whole("The number of enrolled samples", len(roles["enrolled"].source.rows), 1))
    require_strangers(request.confidence, used.get("calibration", ()), used["enrolled"])
    cohort = used.pop("cohort", set())
    if shared := {name for names in used.values() for name in cohort & names}:
        raise ValueError(
            f"The cohort shares {len(shared):,} identities with the gallery or its calibration, such as "
            f"{min(shared)!r}. The guarantee needs them disjoint."
        )
    if "cohort" in roles:
        options.whole("The number of cohort samples", len(roles["cohort"].source.rows), options.MIN_COHORT)


def _built(request: Enrolling, rows: dict[str, Rows], encoder: Any, feedback: Feedback) -> Gallery:
    enrolled, given, cohort = rows["enrolled"], rows.get("calibration"), None
    if "cohort" in rows:
        cohort = Cohort.among(choosing.population_of({"cohort": rows["cohort"]}, request.seed, None))
    fpir, top_k = request.fpir or DEFAULT_FPIR, request.cohort_top_k
    gallery = Gallery.__new__(Gallery)._configure(
        enrolled.vectors, fpir, request.confidence, request.score, cohort, top_k, encoder
    )
    with feedback.progress("Calibrating", len(enrolled)) as advance:
        gallery._enrol_first(enrolled, given, request.seed, advance)
    return gallery


def _require_no_model_options(embedding: Embedding, reason: str) -> None:
    if changed := [name for name in RECORDED if getattr(embedding.model, name) != getattr(Model, name)]:
        raise ValueError(f"`{changed[0]}` cannot be chosen, since {reason}. Leave it out.")


def _change(request: Enrolling, feedback: Feedback) -> Gallery | None:
    for each in fields(request):
        if (
            each.name not in (*_OF_A_CHANGE, "reference_encoding", "identity_per_row")
            and getattr(request, each.name) != each.default
        ):
            raise ValueError(
                f"`{each.name}` belongs to a new gallery, and `add`, `remove` and `merge` change a saved one. "
                "Leave it out."
            )
    _require_no_model_options(request.embedding, "the gallery records its encoder")
    output, added = Path(request.output).expanduser(), None
    if not (output / GALLERY.manifest_file).is_file():
        raise ValueError(f"There is no gallery in {output} to change. Name its folder as `output`.")
    if request.add is not None:
        added = to_enrol(request.add, request)
        require_use_of_model([added.source], request.embedding)
        if not added.source.is_embedded:  # this may take hours, during which others must be free to change the gallery
            recorded = _rehearsed(output, request, added).encoder
            added.source.embed(added.side, encoder_for(recorded, request.embedding), feedback)
    if not is_first_rank():
        return None

    rows, encoder = added.load(None) if added else (None, None)
    with Gallery.editing(output) as gallery:
        require_same_encoder(gallery.encoder, encoder, request.add)
        _change_names(gallery, request)
        if rows is not None:
            if again := len(set(rows.identities).intersection(gallery.identities)):
                feedback.say(f"Identities that were enrolled already, and get more samples: {again:,}.")
            with feedback.progress("Calibrating", len(rows) + gallery._contents.enrolled.samples) as advance:
                gallery._add(rows, advance)
    merged = f" Names merged: {len(set(request.merge)):,}." if request.merge else ""
    feedback.say(f"Identities removed: {len(set(request.remove or ())):,}.{merged} Samples added: {len(rows or ()):,}.")
    return gallery


def _change_names(gallery: Gallery, request: Enrolling) -> None:
    if request.remove:
        gallery.remove(request.remove)
    if request.merge:
        gallery.merge(request.merge, into=request.into)


def _rehearsed(output: Path, request: Enrolling, added: Named) -> Gallery:
    """The saved gallery, once it has refused whatever names alone decide. That comes before anything is embedded."""
    gallery = Gallery.from_pretrained(output)
    with warnings.catch_warnings(action="ignore"):
        _change_names(gallery, request)
        require_room(gallery._contents.enrolled.samples + len(added.source.rows))
        gallery._check_names(gallery._contents, added.used)
    return gallery
