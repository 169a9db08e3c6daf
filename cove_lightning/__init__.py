"""True-accept rate at a guaranteed false-accept rate. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cove_lightning.callbacks.callback import COVECallback as COVECallback
    from cove_lightning.core.warning_classes import COVEWarning as COVEWarning
    from cove_lightning.core.warning_classes import GuaranteeWarning as GuaranteeWarning
    from cove_lightning.core.warning_classes import InputWarning as InputWarning
    from cove_lightning.data.benchmarks.benchmark_pools import load_benchmark as load_benchmark
    from cove_lightning.data.loaded import Embeddings as Embeddings
    from cove_lightning.data.loaded import load_embeddings as load_embeddings
    from cove_lightning.data.loaded import split_by_identity as split_by_identity
    from cove_lightning.data.module import IdentityDataModule as IdentityDataModule
    from cove_lightning.data.reading import load_data as load_data
    from cove_lightning.data.synthetic import hub_model as hub_model
    from cove_lightning.deploy.gallery.gallery import Gallery as Gallery
    from cove_lightning.deploy.gallery.results import Candidate as Candidate
    from cove_lightning.deploy.gallery.results import Found as Found
    from cove_lightning.deploy.gallery.results import ThresholdPair as ThresholdPair
    from cove_lightning.deploy.matching.matching import Matching as Matching
    from cove_lightning.deploy.matching.matching import MatchList as MatchList
    from cove_lightning.deploy.verifier.auditing import Audit as Audit
    from cove_lightning.deploy.verifier.cells import Reach as Reach
    from cove_lightning.deploy.verifier.promise import Promise as Promise
    from cove_lightning.deploy.verifier.trials import Evidence as Evidence
    from cove_lightning.deploy.verifier.verifier import Verifier as Verifier
    from cove_lightning.encoders.encoder import Encoder as Encoder
    from cove_lightning.encoders.loading import load_encoder as load_encoder
    from cove_lightning.evaluation.api import evaluate as evaluate
    from cove_lightning.evaluation.api import sweep as sweep
    from cove_lightning.evaluation.contenders import compare as compare
    from cove_lightning.evaluation.planning import PlanRow as PlanRow
    from cove_lightning.evaluation.planning import plan as plan
    from cove_lightning.hub.remote import Push as Push
    from cove_lightning.metrics.metric import COVEFAR as COVEFAR
    from cove_lightning.overlap.record import Overlap as Overlap
    from cove_lightning.report.comparison import Comparison as Comparison
    from cove_lightning.report.gaps import Gate as Gate
    from cove_lightning.report.records import Result as Result
    from cove_lightning.report.records import SearchResult as SearchResult
    from cove_lightning.report.report import Report as Report

# Importing torch takes seconds and Lightning more, so each name loads when it is first used.
_HOMES = {
    "COVEFAR": "metrics.metric",
    "COVECallback": "callbacks.callback",
    "COVEWarning": "core.warning_classes",
    "GuaranteeWarning": "core.warning_classes",
    "InputWarning": "core.warning_classes",
    "Encoder": "encoders.encoder",
    "Gallery": "deploy.gallery.gallery",
    "IdentityDataModule": "data.module",
    "Matching": "deploy.matching.matching",
    "Report": "report.report",
    "Verifier": "deploy.verifier.verifier",
    "compare": "evaluation.contenders",
    "evaluate": "evaluation.api",
    "hub_model": "data.synthetic",
    "load_benchmark": "data.benchmarks.benchmark_pools",
    "load_data": "data.reading",
    "load_embeddings": "data.loaded",
    "load_encoder": "encoders.loading",
    "plan": "evaluation.planning",
    "split_by_identity": "data.loaded",
    "sweep": "evaluation.api",
    # The types that those return.
    "Audit": "deploy.verifier.auditing",
    "Candidate": "deploy.gallery.results",
    "Comparison": "report.comparison",
    "Embeddings": "data.loaded",
    "Evidence": "deploy.verifier.trials",
    "Found": "deploy.gallery.results",
    "Gate": "report.gaps",
    "Overlap": "overlap.record",
    "MatchList": "deploy.matching.matching",
    "PlanRow": "evaluation.planning",
    "Promise": "deploy.verifier.promise",
    "Push": "hub.remote",
    "Reach": "deploy.verifier.cells",
    "Result": "report.records",
    "SearchResult": "report.records",
    "ThresholdPair": "deploy.gallery.results",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
