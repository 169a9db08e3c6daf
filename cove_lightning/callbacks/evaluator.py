"""`COVEEvaluator`: the guaranteed TAR as an evaluator of sentence-transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from cove_lightning.core import options
from cove_lightning.core.encoder_match import NEEDS_SIDES
from cove_lightning.core.rows import PROBE, REFERENCE, Rows
from cove_lightning.core.warning_classes import warn_all
from cove_lightning.data import reading, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import STAND_IN_WIDTH
from cove_lightning.encoders.inputs.texts import is_empty
from cove_lightning.encoders.modes import evaluating
from cove_lightning.evaluation.inputs import Inputs, Origin
from cove_lightning.evaluation.protocol import RowsByRole, cohort_rows
from cove_lightning.evaluation.reporting import Effort
from cove_lightning.evaluation.settings import Settings
from cove_lightning.metrics import scoring
from cove_lightning.overlap.weights import layer_hashes
from cove_lightning.report.figures import far_key
from cove_lightning.report.report import Report

# Its trainer takes only a subclass. Without the library this module must still import, as `import *` does.
if TYPE_CHECKING or find_spec("sentence_transformers"):
    from sentence_transformers.base.evaluation import BaseEvaluator
else:
    BaseEvaluator = object


class COVEEvaluator(BaseEvaluator):
    """Measure a `SentenceTransformer`'s TAR at guaranteed FARs, in its trainer or by itself.

    The figures have the callback's keys without the stage, such as `tar_far_1e_3`, and the trainer puts `eval_` before
    each. They also go to the model's card. If the embeddings allow no TAR, it warns with the cause and gives 0.

    Args:
        data: Texts with their identities, in any form that `load_data` takes. They must be of other identities than
            the training data, which is not checked.
        far: One FAR or several to guarantee. The TAR at the first is the `primary_metric`.
        name: Goes before each key, and names the data on the card.
        rule: Whose TAR to give. With `confidence`, it may be `cove_capped`.
        batch_size: How many texts go through the model at once.
        prompt: Text to put before each text, or the name of one of the model's prompts. By default the model's own.
        probe_prompt: The prompt of probes, where it differs from that of references.
        reference_prompt: The prompt of references, where it differs from that of probes.
        data_options: The keyword arguments of `load_data`, such as `identity_column` and `input_column`.
        **settings: The other options of `evaluate`, such as `confidence`, `score`, `metrics` and `seed`.

    Raises:
        ValueError: If the data or an option is unusable, or if no model could reach a FAR on these identities.

    Attributes:
        report: The latest report, or None.
        primary_metric: The key that is to pick the best model. A higher value is better.
    """

    def __init__(
        self,
        data: Any,
        *,
        far: float | Sequence[float] = 1e-3,
        name: str = "",
        rule: str = "cove",
        batch_size: int = 32,
        prompt: str | None = None,
        probe_prompt: str | None = None,
        reference_prompt: str | None = None,
        data_options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if unknown := set(settings) - set(vars(Settings())):
            raise ValueError(f"COVEEvaluator has no option `{min(unknown)}`. Those of the data go in `data_options`.")
        fars = options.as_list(far)
        self._settings = scoring.with_rule(Settings.from_arguments(settings, far=fars), rule)
        self._cohort = cohort_rows(settings.get("cohort"))
        self._rule = rule
        self._batch_size = options.check_integer("batch_size", batch_size, 1)
        own = {PROBE: probe_prompt, REFERENCE: reference_prompt}
        self._prompts = {side: prompt if each is None else each for side, each in own.items()}
        self._source = reading.read_samples(data, Choices(**data_options or {}))
        self._texts = self._checked_texts()
        self._warned: set[str] = set()
        self.name = name
        self.primary_metric = self._key(far_key(float(fars[0])))
        self.report: Report | None = None
        # The labels alone decide what is in reach, so a run that could pick no best model is refused before it starts.
        width = STAND_IN_WIDTH if self._cohort is None else self._cohort.vectors.shape[1]
        rehearsal = self._score(self._source.with_stand_ins(width).embeddings, Effort.TAR, Origin())
        if rehearsal.unreachable:
            raise ValueError(next(iter(rehearsal.unreachable.values())))

    def __call__(
        self, model: Any, output_path: str | None = None, epoch: float = -1, steps: int = -1
    ) -> dict[str, float]:
        """Embed the texts with a `SentenceTransformer`, and return the figures. A trainer gives the other arguments."""
        if not hasattr(model, "encode") or not hasattr(model, "prompts"):
            raise ValueError(f"COVEEvaluator takes a SentenceTransformer, found {type(model).__name__}.")
        in_fit = steps >= 0
        origin = Origin(layer_hashes=layer_hashes(model), in_fit=in_fit)
        outcome = self._score(self._embed(model), Effort.EPOCH if in_fit else Effort.FULL, origin)
        warn_all([each for each in outcome.warnings if str(each) not in self._warned], "COVEEvaluator: ")
        self._warned.update(map(str, outcome.warnings))
        self.report = outcome.report
        figures = {self._key(key): value for key, value in outcome.figures.items()}
        self.store_metrics_in_model_card_data(model, figures, epoch, steps)
        return figures

    @property
    def description(self) -> str:
        """What the card calls the task."""
        return "Verification"

    def get_config_dict(self) -> dict[str, Any]:
        """Return the settings that the card shows beside the figures."""
        setup = self.report.settings if self.report else self._settings
        shown = {name: getattr(setup, name) for name in ("num_calibration", "draws", "score", "confidence")}
        return {"rule": self._rule} | {name: value for name, value in shown.items() if value is not None}

    def _key(self, figure: str) -> str:
        return f"{self.name}_{figure}" if self.name else figure

    def _checked_texts(self) -> list[str]:
        source = self._source
        if (modality := schema.modality_of(source.dataset)) != "text":
            raise ValueError(
                f"COVEEvaluator embeds texts, and this data is {modality}. Use "
                "`evaluate(**load_embeddings(data, encoder=load_encoder(model)))`."
            )
        if len(set(self._prompts.values())) > 1 and "sides" not in source.labels:
            raise ValueError(NEEDS_SIDES)
        texts: list[str] = source.dataset.select_columns("text")[:]["text"]
        if empty := [name for name, text in zip(source.names, texts, strict=True) if is_empty(text)]:
            raise ValueError(f"Empty texts: {len(empty):,}, such as {empty[0]}. Fill them in, or leave them out.")
        return texts

    def _embed(self, model: Any) -> torch.Tensor:
        asked = [self._prompts[side] for side in self._source.labels.get("sides") or [PROBE] * len(self._texts)]
        parts, order = [], []
        for prompt in dict.fromkeys(asked):
            rows = [row for row, own in enumerate(asked) if own == prompt]
            with evaluating(model):
                embeddings = model.encode(
                    [self._texts[row] for row in rows],
                    prompt=model.prompts.get(prompt, prompt),
                    batch_size=self._batch_size,
                    convert_to_tensor=True,
                    show_progress_bar=False,
                )
            parts.append(embeddings)
            order += rows
        return torch.cat(parts)[torch.tensor(order).argsort()]

    def _score(self, embeddings: Any, effort: Effort, origin: Origin) -> scoring.Outcome:
        rows = Rows.from_embeddings(embeddings, **self._source.labels)
        origin = replace(origin, data=self._source.description | {"modality": "text"})
        inputs = Inputs(RowsByRole(rows, None, self._cohort), origin)
        return scoring.score_epoch(inputs, self._settings, self._rule, effort, rows.vectors.device)
