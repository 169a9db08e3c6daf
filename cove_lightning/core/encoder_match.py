"""An encoder's description and fingerprint, and the check that two descriptions are of the same encoder."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from hashlib import shake_128
from typing import Any, TypedDict

import numpy as np


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """The arguments of `load_encoder` that a description records and a saved encoder keeps, in their stored order."""

    modality: str | None = None
    pooling: str | None = None
    image_size: int | tuple[int, int] | None = None
    crop: float | None = None
    prompt: str | None = None
    probe_prompt: str | None = None
    reference_prompt: str | None = None


class EncoderDescription(TypedDict, total=False):
    """What reports and verifiers record of an encoder. It is a plain dict, and an earlier release's has fewer keys.

    The keys from `modality` to `reference_prompt` are the options of `load_encoder`, as they took effect.
    """

    name: str | None  # None for a model in memory, and where a local path was kept off the Hub
    local: bool
    revision: str | None
    commit: str | None
    function: bool  # whether `name` is the user's own function
    checkpoint: dict[str, Any]
    tuned: bool  # whether its weights were changed after it was loaded by `name`
    base_model: str  # the Hub repository that it was built on
    beside: dict[str, Any]  # in a loaded verifier or gallery: the folder or the commit that also holds a model
    library: str
    library_version: str
    architecture: str
    modality: str
    pooling: str | None
    image_size: int | list[int] | None  # one side, or the height and width that the whole image is resized to
    crop: float | None
    prompt: str | None
    probe_prompt: str | None
    reference_prompt: str | None
    preprocessing: dict[str, Any]
    precision: str
    weights: str | None  # their hash, or None where they were sharded
    own_code: bool
    similarity: str  # the score that the model was made for, such as dot, if it ranks differently from the cosine
    loading: int
    decoding: int
    fingerprint: dict[str, Any]
    cove_training_identities: dict[str, Any]  # keyed hashes of the identities that trained it


SIDE_PROMPTS = ("probe_prompt", "reference_prompt")
OPTIONS = tuple(option.name for option in fields(EncoderOptions))
IDENTITY = ("weights", "architecture", *OPTIONS, "preprocessing")
# Raise this when a published model is built differently, and keep the earlier way for the verifiers that use it.
NEWEST_LOADING = 2
NEEDS_SIDES = (
    "The encoder has one prompt for probes and another for references, so every sample needs its side: without sides "
    "the guarantee does not hold. Give the data its sides, or use one `prompt` for all."
)
MAKE_ENCODER = (
    "load_encoder makes one from a name (of a Hub repository, a timm model, a folder, an ONNX file or "
    "module:function), a recorded description, a SentenceTransformer, a timm model, a transformers model with its "
    "`processor`, or any torch module with a `transform`."
)
# A sketch is part of the verifier's format: these two numbers, and the signs below, must stay as they are.
_DIRECTIONS = 12
_STEPS = 500


def description_of(encoder: Any) -> dict[str, Any]:
    """Return a copy of an `Encoder`'s description, given the encoder or the description."""
    description = getattr(encoder, "description", encoder)
    if not isinstance(description, Mapping):
        raise ValueError(
            f"encoder must be an Encoder or its description, found {type(encoder).__name__}. {MAKE_ENCODER}"
        )
    return dict(description)


def differences(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """List how the `given` encoder differs from the `recorded` one, as phrases that follow "it has"."""
    found = [
        f"{key} {given.get(key)!s:.200}, not {recorded.get(key)!s:.200}"
        for key in IDENTITY
        if given.get(key) != recorded.get(key)
    ]
    if not found and "weights" in recorded and recorded["weights"] is None:
        found.append("weights that cannot be compared, since they were sharded over several processes")
    # Each difference above changes the fingerprint too, so that is compared only where there is no other.
    comparable = not found and "fingerprint" in recorded and "fingerprint" in given
    if comparable and not same_fingerprint(recorded["fingerprint"], given["fingerprint"]):
        found.append("the same weights but another fingerprint, so its transform, config or buffers differ")
    if "decoding" in recorded and decoding_of(given) != decoding_of(recorded):
        found.append(f"decoding {decoding_of(given)}, not {decoding_of(recorded)}")
    return found


def require_same(recorded: Mapping[str, Any] | None, given: Mapping[str, Any] | None, name: object) -> None:
    """Refuse the embeddings called `name` if their encoder, `given`, is known to differ from `recorded`."""
    if recorded and given and (found := differences(recorded, given)):
        raise ValueError(
            f"{name} was embedded with {given.get('name')}, and cannot be scored against embeddings of "
            f"{recorded.get('name')}: it has {'; '.join(found)}. Embed both with one encoder."
        )


def decoding_of(description: Mapping[str, Any]) -> Any:
    """Return the version of the steps that turn a file into the model's input."""
    return description.get("decoding", 1)


def loading_of(description: Mapping[str, Any]) -> Any:
    """Return the version of the steps that turn a repository's files into a model."""
    return description.get("loading", 1)


def has_two_prompts(description: Mapping[str, Any] | None) -> bool:
    """Return whether an encoder has separate prompts for probes and references."""
    return any((description or {}).get(key) is not None for key in SIDE_PROMPTS)


def sketch(embedding: np.ndarray) -> str | None:
    """Summarise an embedding in a few integers: its width, its log length, and its direction along fixed axes.

    The root mean square of the change along the axes estimates how far the unit vector moved.
    """
    vector = embedding.astype(np.float64).ravel()
    length = np.linalg.norm(vector)
    if not 0 < length < np.inf:
        return None
    along = [(2.0 * (fixed_bytes(f"axis {axis}", len(vector)) & 1) - 1) @ vector for axis in range(_DIRECTIONS)]
    steps = np.round(_STEPS * np.array([np.log(length), *np.divide(along, length)])).astype(int)
    return " ".join(map(str, (len(vector), *steps)))


def fixed_bytes(purpose: str, count: int) -> np.ndarray:
    """Return pseudo-random bytes that no release of any library can change."""
    return np.frombuffer(shake_128(purpose.encode()).digest(count), dtype=np.uint8)


def same_fingerprint(recorded: Any, given: Any) -> bool:
    """Return whether two fingerprints agree within the larger of their tolerances. A malformed one never does."""
    try:
        tolerance = max(recorded["tolerance"], given["tolerance"])
        pairs = zip(recorded["sketches"], given["sketches"], strict=True)
        return recorded["buffers"] == given["buffers"] and all(
            first is None or (second is not None and _distance(first, second) <= tolerance) for first, second in pairs
        )
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        return False


def _distance(first: str, second: str) -> float:
    change = np.array(first.split(), dtype=float) - np.array(second.split(), dtype=float)
    # Rounding alone can move the length by a step.
    return np.inf if change[0] else max(abs(change[1]) - 1, np.sqrt(np.mean(change[2:] ** 2))) / _STEPS
