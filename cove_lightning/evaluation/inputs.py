"""What an evaluation is given: the rows, perhaps a trial list, and where they came from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cove_lightning.core.provenance import provenance_of
from cove_lightning.core.rows import Rows
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import warn_all
from cove_lightning.deploy.arguments import common_encoder
from cove_lightning.evaluation.protocol import RowsByRole, calibration_rows, cohort_rows
from cove_lightning.evaluation.settings import Settings
from cove_lightning.evaluation.standard.trial_list import TrialList
from cove_lightning.overlap.record import Overlap, look_up, without_hashes


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the embeddings came from. The report records it, and no figure depends on it.

    Attributes:
        encoder: The encoder's description, without the hashes of its training identities.
        checkpoint: The name of the weights.
        layer_hashes: A hash of each layer of the module that was scored, where its weights have no hash as a whole.
        data: The data's description.
        overlap: Whether the evaluated identities trained the encoder, or None if nobody asked.
        in_fit: Whether this is a validation inside `fit`, whose identities pick the checkpoint.
        doubts: Warnings about the samples, from reading or embedding them.
    """

    encoder: dict[str, Any] | None = None
    checkpoint: str | None = None
    layer_hashes: Sequence[str] = ()
    data: dict[str, Any] | None = None
    overlap: Overlap | None = None
    in_fit: bool = False
    doubts: Sequence[str] = ()

    def with_encoder(self, description: Mapping[str, Any] | None, identities: Iterable[str]) -> "Origin":
        """Return a copy that names an encoder and its checkpoint, and says whether `identities` trained it."""
        checkpoint = ((description or {}).get("checkpoint") or {}).get("name")
        identities = set(identities)
        return replace(
            self,
            encoder=without_hashes(description),
            checkpoint=checkpoint and Path(checkpoint).name,
            overlap=look_up(description, identities) if description and identities else None,
        )


@dataclass(frozen=True)
class Inputs:
    """All that `make_report` evaluates. `rows` is None for a trial list whose identities are not known."""

    rows: RowsByRole | None
    origin: Origin = Origin()
    trials: TrialList | None = None


def read_inputs(
    settings: Settings,
    embeddings: Any,
    identities: Any,
    *,
    calibration: Any = None,
    cohort: Any = None,
    trials: Any = None,
    encoder: Any = None,
    check_overlap: bool = True,
    **labels: Any,
) -> Inputs:
    """Check and quantise the arguments of `evaluate` that hold data. `labels` are its other columns of labels."""
    loaded = provenance_of(embeddings)
    rows = None
    if identities is None and trials is not None:
        given = {"calibration": calibration} | labels
        if unused := [name for name, value in given.items() if value is not None and name != "sample_ids"]:
            raise ValueError(
                f"`{unused[0]}` has no effect on a trial list without identities. Give identities, or leave it out."
            )
        vectors = exact.quantise(exact.as_matrix(embeddings))
        trials = TrialList.from_arguments(trials, vectors, None, cohort_rows(cohort), labels.get("sample_ids"))
    else:
        main = Rows.from_embeddings(embeddings, identities, **labels)
        rows = RowsByRole(main, calibration_rows(calibration), cohort_rows(cohort))
        warn_all(rows.absent_label_warnings(settings.ignore_identities))
        if trials is not None:
            # A published list keeps its trials between copies, although copies share a sample id.
            ids = loaded.listed_ids or main.sample_ids
            trials = TrialList.from_arguments(trials, main.vectors, main.sides, None, ids)

    description = common_encoder(encoder, embeddings=embeddings, calibration=calibration, cohort=cohort)
    doubts = []
    for provenance in (loaded, provenance_of(calibration), provenance_of(cohort)):
        provenance.warn()
        doubts += provenance.messages()
    looked_up = rows.scored_identities(settings.ignore_identities) if rows and check_overlap else ()
    return Inputs(rows, Origin(data=loaded.data, doubts=doubts).with_encoder(description, looked_up), trials)
