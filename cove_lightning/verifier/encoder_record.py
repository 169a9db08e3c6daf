"""The encoder that made some stored units, and the checks that later embeddings come from it too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cove_lightning.core import encoder_match, exact


@dataclass(frozen=True)
class EncoderRecord:
    """An encoder's width and, if it was given, its description. Messages call whatever holds the units `owner`."""

    owner: str
    width: int
    description: dict[str, Any] | None

    @property
    def name(self) -> str:
        """What messages call the encoder."""
        return (self.description or {}).get("name") or "an unnamed encoder"

    def matrix(self, embeddings: Any, name: str) -> Tensor:
        """Embeddings as a matrix, if they have the encoder's width."""
        matrix = exact.as_matrix(embeddings, name)
        if matrix.shape[1] != self.width:
            raise ValueError(
                f"The {name} have width {matrix.shape[1]}, but this {self.owner} was calibrated at width {self.width} "
                f"with {self.name}. Embed them with the same encoder."
            )
        return matrix

    def check(self, encoder: Any) -> None:
        """Raise a ValueError unless this `Encoder` embeds as the recorded one did."""
        if (recorded := self.description) is None:
            raise ValueError(f"This {self.owner} records no encoder. Calibrate it with `encoder=` to have it checked.")
        if found := _differences(encoder, recorded):
            raise ValueError(
                f"This {self.owner} was calibrated with {self.name}, and cannot be used with "
                f"{description_of(encoder).get('name') or 'this encoder'}: it has {'; '.join(found)}. Use the same "
                "encoder, or calibrate again."
            )


def _differences(encoder: Any, recorded: Mapping[str, Any]) -> list[str]:
    if not isinstance(encoder, Mapping):
        from cove_lightning.encoders.encoder import Encoder, differences_from

        if isinstance(encoder, Encoder):
            return differences_from(encoder, recorded)
    return encoder_match.differences(recorded, description_of(encoder))


def require_sides(encoder: Any, has_sides: bool, advice: str = "") -> None:
    """Refuse samples without sides from an encoder, or its description, that has a prompt for each."""
    if not has_sides and encoder is not None and encoder_match.has_two_prompts(description_of(encoder)):
        raise ValueError(f"{encoder_match.NEEDS_SIDES} {advice}".strip())


def description_of(encoder: Any) -> dict[str, Any]:
    """The description of an `Encoder`, or a copy of one that is given as it is."""
    description = getattr(encoder, "description", encoder)
    if not isinstance(description, Mapping):
        raise ValueError(f"encoder must be an Encoder or its description, found {type(encoder).__name__}.")
    return dict(description)
