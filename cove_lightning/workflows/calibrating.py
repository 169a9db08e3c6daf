"""From labelled data to a saved verifier, with some identities held back or kept as its cohort."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cove_lightning.core import roles
from cove_lightning.core.rows import Rows
from cove_lightning.core.scores import needs_cohort
from cove_lightning.evaluation.settings import DEFAULT_COHORT_SHARE
from cove_lightning.report.render import pages
from cove_lightning.storage import folders
from cove_lightning.verifier import choosing, storage
from cove_lightning.verifier.manifest import VERIFIER
from cove_lightning.verifier.promise import Promise
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows.entries import IDENTITY_PER_ROW, OnePerRow, lacks_identities
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank
from cove_lightning.workflows.inputs import Source, loaded_rows, open_source, require_same_encoder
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
    shares, promise = _shares(request), _promise(request)
    sources = [source for source in (request.data, request.cohort) if isinstance(source, str)]
    output, kind = Path(request.output).expanduser(), VERIFIER
    if (output / storage.ROLES).resolve() in (Path(source).expanduser().resolve() for source in sources):
        raise ValueError(f"The verifier's {storage.ROLES} would replace the data in {output}. Choose another `output`.")
    folders.require_free(output, [kind.manifest_file, storage.ROLES], kind.files_in)
    opened = [
        _open(request.data, request),
        *(open_source(each, request.embedding.for_other_sources) for each in sources[1:]),
    ]
    labels = [found.rows for source in opened if (found := source.labels_only())]
    if len(labels) == len(opened):
        with warnings.catch_warnings(action="ignore"):  # the real rows give the same ones
            _verifier(request, _parts(request, shares, labels), promise, None)
    for source in opened:
        source.embed(feedback)
    if not is_first_rank():
        return None

    with _offering_rows(request.data, request):
        loaded = list(map(loaded_rows, opened))
    for cohort in loaded[1:]:
        require_same_encoder(loaded[0].encoder, cohort.encoder, request.cohort)
    parts = _parts(request, shares, [each.rows for each in loaded])
    verifier = _verifier(request, parts, promise, loaded[0].encoder)
    listed = {
        (role, identity, sample)
        for role, rows in parts.items()
        for identity, sample in zip_longest(rows.identities, rows.sample_ids or (), fillvalue="")
    }
    contents = kind.pack(*verifier._stored()) | {storage.ROLES: pages.to_csv(storage.ROLES_HEADER, sorted(listed))}
    return Calibrated(verifier, kind.save(output, contents), parts)


def _open(name: str, request: Calibrating) -> Source:
    if request.identity_per_row:
        return OnePerRow(name, request.embedding)
    with _offering_rows(name, request):
        return open_source(name, request.embedding)


@contextmanager
def _offering_rows(name: str, request: Calibrating) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not request.identity_per_row and lacks_identities(name, request.embedding):
            raise ValueError(f"{error} {IDENTITY_PER_ROW}") from None
        raise


def _promise(request: Calibrating) -> Promise | None:
    """A single FAR is remembered. Several only describe the verifier."""
    if request.settings.far and len(request.settings.far) == 1:
        return Promise.of(request.settings.far[0], request.confidence, request.rule)
    return Promise.of(None, None, request.rule)


def _parts(request: Calibrating, shares: dict[str, float], sources: list[Rows]) -> dict[str, Rows]:
    everyone, *cohort = sources
    by_role = roles.rows_by_role(everyone.identities, shares, request.seed)
    return {role: everyone[rows] for role, rows in by_role.items()} | dict(zip(["cohort"], cohort, strict=False))


def _verifier(request: Calibrating, parts: dict[str, Rows], promise: Promise | None, encoder: Any) -> Verifier:
    chosen, cohort = choosing.from_roles(parts, request.seed, request.template_size, request.per_group)
    return Verifier.__new__(Verifier)._adopt(
        chosen, cohort, request.score, request.cohort_top_k, request.template_size, promise, encoder
    )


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
