"""One prompt for every text, or one for probes and another for references."""

from collections.abc import Callable
from dataclasses import dataclass

from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.encoders.backbone import Steps
from cove_lightning.encoders.request import Request


@dataclass(frozen=True)
class Prompts:
    """Either `prompt`, or else two that differ. A side without one has the empty text."""

    prompt: str | None = None
    probe_prompt: str | None = None
    reference_prompt: str | None = None

    @classmethod
    def of(cls, request: Request, text_of: Callable[[str | None], str | None] = lambda asked: asked) -> "Prompts":
        """The prompts asked for. `text_of` looks up a model's own prompts by name, and its default one by None."""
        probe, reference = (
            text_of(request.prompt if own is None else own) for own in (request.probe_prompt, request.reference_prompt)
        )
        return cls(probe) if (probe or "") == (reference or "") else cls(None, probe or "", reference or "")

    def steps(self, with_prompt: Callable[[str], Steps]) -> Steps | dict[str, Steps]:
        """The preprocessing, or that of each side."""
        if self.probe_prompt is None or self.reference_prompt is None:
            return with_prompt(self.prompt or "")
        return {PROBE: with_prompt(self.probe_prompt), REFERENCE: with_prompt(self.reference_prompt)}
