"""True-accept rate at a guaranteed false-accept rate. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cove_lightning.callbacks.callback import COVECallback
    from cove_lightning.core.warning_classes import COVEWarning, GuaranteeWarning, InputWarning
    from cove_lightning.data.benchmarks.benchmark_pools import load_benchmark
    from cove_lightning.data.loaded import load_embeddings
    from cove_lightning.data.module import IdentityDataModule
    from cove_lightning.data.reading import load_data
    from cove_lightning.data.splitting import split_by_identity
    from cove_lightning.data.synthetic import hub_model
    from cove_lightning.encoders.encoder import Encoder
    from cove_lightning.encoders.loading import load_encoder
    from cove_lightning.evaluation.api import evaluate, sweep
    from cove_lightning.evaluation.contenders import compare
    from cove_lightning.evaluation.planning import plan
    from cove_lightning.deploy.gallery.gallery import Gallery
    from cove_lightning.metrics.metric import COVEFAR
    from cove_lightning.report.report import Report
    from cove_lightning.deploy.verifier.verifier import Verifier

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
    "split_by_identity": "data.splitting",
    "sweep": "evaluation.api",
}

__all__ = [
    "COVEFAR",
    "COVECallback",
    "COVEWarning",
    "Encoder",
    "Gallery",
    "GuaranteeWarning",
    "IdentityDataModule",
    "InputWarning",
    "Report",
    "Verifier",
    "compare",
    "evaluate",
    "hub_model",
    "load_benchmark",
    "load_data",
    "load_embeddings",
    "load_encoder",
    "plan",
    "split_by_identity",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
