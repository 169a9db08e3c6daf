"""From labelled data to a saved verifier, with some identities held back or kept as its cohort."""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from cove_lightning.core import roles
from cove_lightning.core.rows import Rows
from cove_lightning.core.scores import needs_cohort
from cove_lightning.evaluation.settings import DEFAULT_COHORT_SHARE
from cove_lightning.render import pages
from cove_lightning.storage import files
from cove_lightning.verifier import choosing, storage
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows import inputs
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank
from cove_lightning.workflows.requests import Calibrating

HELD_BACK = "held back"


@dataclass(frozen=True)
class Calibrated:
    """A saved verifier, and the rows of each role."""

    verifier: Verifier
    folder: Path
    parts: dict[str, Rows]


def calibrate(request: Calibrating, feedback: Feedback = SILENT) -> Calibrated | None:
    """Save a verifier and the role of each identity. Only the first rank gets the result."""
    if request.data is None:
        raise ValueError("Give the identities to calibrate on as `data`.")
    settings, shares = request.settings, _shares(request)
    files.require_folder(Path(request.output).expanduser())
    sources = [source for source in (request.data, request.cohort) if isinstance(source, str)]
    prepared = [inputs.prepare(source, request.embedding, feedback) for source in sources]
    if not is_first_rank():
        return None

    everyone, *cohort = (each.load() for each in prepared)
    by_role = roles.rows_by_role(everyone.rows.identities, shares, settings.seed)
    parts = {role: everyone.rows[rows] for role, rows in by_role.items()}
    if cohort:
        parts["cohort"] = cohort[0].rows
    verifier = Verifier.__new__(Verifier)._adopt(
        *choosing.from_roles(parts, settings.seed, None, False),
        settings.score,
        settings.cohort_top_k,
        None,
        None,
        everyone.encoder,
    )
    folder = verifier.save_pretrained(request.output)
    listed = {
        (role, identity, sample)
        for role, rows in parts.items()
        for identity, sample in zip_longest(rows.identities, rows.sample_ids or (), fillvalue="")
    }
    files.write_files(folder, {storage.ROLES: pages.to_csv(["role", "identity", "sample"], sorted(listed))})
    return Calibrated(verifier, folder, parts)


def _shares(request: Calibrating) -> dict[str, float]:
    """Each role's share of the identities."""
    if request.cohort is not None and not needs_cohort(request.score):
        raise ValueError(f"The {request.score} score takes no `cohort`. Choose csls or snorm, or leave it out.")
    shares = {} if request.hold_back is None else {HELD_BACK: request.hold_back}
    if needs_cohort(request.score) and not isinstance(request.cohort, str):
        shares["cohort"] = request.cohort or DEFAULT_COHORT_SHARE
    if sum(shares.values()) >= 1:
        raise ValueError("`hold_back` and `cohort` leave no identities to calibrate on. Lower them.")
    return shares | {"calibration": 1 - sum(shares.values())}
