"""Looking probes up in a saved gallery, and writing a row for each of them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cove_lightning.core.doubts import Doubt, Gravity
from cove_lightning.core.encoder_match import has_two_prompts
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.gallery.gallery import Gallery
from cove_lightning.gallery.stored import GALLERY
from cove_lightning.report.render import pages
from cove_lightning.storage import files
from cove_lightning.workflows.entries import Loaded, Opened, require_other_file, require_use_of_model
from cove_lightning.workflows.entry_requests import Searching
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank
from cove_lightning.workflows.recorded import encoder_for

UNREADABLE = "not searched: it is empty or cannot be read"
NO_DIRECTION = "not searched: its embedding is missing, zero or not finite"
OUT_OF_REACH = "the gallery's FPIR is unreachable"
TOO_FAR = "too many strangers score as high"
TIED = "another identity has the same score"
_MILD: dict[str, str] = {flag: flag.in_search for flag in Doubt if flag.gravity is Gravity.MILD}
_GRAVE: dict[str, str] = {flag: flag.in_search for flag in Doubt if flag not in _MILD}


@dataclass(frozen=True)
class Searched:
    """The table that was written, by column, and the gallery that was searched."""

    gallery: Gallery
    columns: dict[str, list[Any]]


def search(request: Searching, feedback: Feedback = SILENT) -> Searched | None:
    """Write the table of matches. Only the first rank gets the result."""
    output, folder = Path(request.output).expanduser(), Path(request.gallery).expanduser()
    files.require_file(output)
    gallery = Gallery.from_pretrained(request.gallery)
    source = Opened(request.data, replace(request.embedding, skip_unreadable=True), as_probes=True)
    require_other_file(output, [folder / name for name in GALLERY.files_in(folder)])
    require_other_file(output, source.files())
    require_use_of_model([source], request.embedding)
    if has_two_prompts(source.encoder) and REFERENCE in source.entries.labels.get("sides", ()):
        raise ValueError(
            f"{request.data} holds embeddings under the prompt of references. Embed the probes by themselves, with "
            "cove embed --side probe."
        )
    source.embed(PROBE, encoder_for(gallery.encoder, request.embedding), feedback)
    if not is_first_rank():
        return None

    ours = _matches(gallery, source.entries.names, source.load_and_warn(gallery.encoder), request.top_k, feedback)
    columns = pages.with_columns(ours, source.entries.columns)
    files.write_file(output, pages.to_csv(list(columns), zip(*columns.values(), strict=True)))
    return Searched(gallery, columns)


def _matches(
    gallery: Gallery, names: list[str], probes: Loaded, top_k: int, feedback: Feedback
) -> dict[str, list[Any]]:
    ranked = [f"{name}_{rank}" for rank in range(1, min(top_k, len(gallery)) + 1) for name in ("candidate", "score")]
    columns: dict[str, list[Any]] = {name: [None] * len(names) for name in ("match", "p_value", "reason", *ranked)}
    columns["reason"] = [UNREADABLE] * len(names)
    vectors, usable = gallery._encoder.matrix(probes.vectors, "probes"), []
    for place, (row, has_direction) in enumerate(zip(probes.rows, vectors.any(dim=1).tolist(), strict=True)):
        flags = probes.flags[place] if probes.flags else ()
        if grave := [_GRAVE.get(flag, f"it is flagged as {flag}") for flag in flags if flag not in _MILD]:
            columns["reason"][row] = f"not searched: {'; '.join(grave)}"
        elif has_direction:
            columns["reason"][row] = "; ".join(f"the input was {_MILD[flag]}" for flag in flags)
            usable.append(place)
        else:
            columns["reason"][row] = NO_DIRECTION
    if usable:
        with feedback.progress("Searching", gallery._contents.enrolled.samples) as advance:
            found = gallery._search(vectors if len(usable) == len(vectors) else vectors[usable], top_k, advance)
        no_match = TOO_FAR if gallery.level else OUT_OF_REACH
        for place, match, p_value, near, tied in zip(
            usable, found.identities, found.p_values.tolist(), found.candidates, found.tied, strict=True
        ):
            row = probes.rows[place]
            reason = "; ".join(
                filter(None, (no_match if match is None else TIED if tied else "", columns["reason"][row]))
            )
            cells = (match, p_value, reason, *(cell for each in near for cell in (each.identity, round(each.score, 6))))
            for column, cell in zip(columns.values(), cells, strict=True):
                column[row] = cell
    return {"probe": names} | columns
