"""Auditing a saved verifier on new, labelled data."""

from cove_lightning.verifier.auditing import Audit
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank
from cove_lightning.workflows.inputs import loaded_rows
from cove_lightning.workflows.recorded import open_for
from cove_lightning.workflows.requests import Auditing


def audit(request: Auditing, feedback: Feedback = SILENT) -> Audit | None:
    """The verifier's FAR and TAR on the data. Only the first rank gets the result."""
    verifier = Verifier.from_pretrained(request.verifier)
    rule = verifier._rule(request.far, request.confidence, request.rule)
    source = open_for(verifier.encoder, request.data, request.embedding)
    if labels := source.labels_only():
        verifier._require_like_calibration(labels.rows)
    source.embed(feedback)
    if not is_first_rank():
        return None
    return verifier._audit(loaded_rows(source).rows, rule, request.seed)
