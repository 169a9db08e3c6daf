"""The forms in which a verifier and a gallery are given samples: with their labels apart, or as one mapping."""

from collections.abc import Mapping, Sequence
from typing import Any

from cove_lightning.core import encoder_match
from cove_lightning.core.doubts import Doubt, Severity
from cove_lightning.core.provenance import provenance_of, recorded_encoder
from cove_lightning.core.rows import PROBE, REFERENCE, Rows, normalise_sides
from cove_lightning.overlap.record import without_hashes

_REASONS: dict[str, str] = {doubt: "" if doubt.severity is Severity.MILD else doubt.in_search for doubt in Doubt}


def rows_of(embeddings: Any, **labels: Any) -> Rows:
    """The rows of a call. If `embeddings` is a mapping with a step's keys, it gives the labels that are None."""
    doubts_of(embeddings)
    if not isinstance(embeddings, Mapping):
        return Rows.from_embeddings(embeddings, **labels)
    given = {**embeddings} | {key: each for key, each in labels.items() if each is not None}
    return Rows.from_argument("embeddings", given)


def rows_of_pool(name: str, pool: Any, *, needs_identities: bool = True) -> Rows:
    """The rows of the argument `calibration` or `cohort`, in any of its forms."""
    doubts_of(pool)
    return Rows.from_argument(name, pool, needs_identities=needs_identities)


def embeddings_in(given: Any) -> Any:
    """The embeddings of an argument that is either those, or a mapping with them."""
    return given.get("embeddings", given) if isinstance(given, Mapping) else given


def doubts_of(given: Any) -> Sequence[Sequence[str]]:
    """Each row's doubts if an argument came from `load_embeddings`, after a warning unless that gave one."""
    provenance = provenance_of(given)
    provenance.warn()
    return provenance.doubts


def common_encoder(encoder: Any, *, check_overlap: bool = True, **given: Any) -> dict[str, Any] | None:
    """Return the description of `encoder`, or else the one that the arguments record. All must agree.

    Args:
        check_overlap: Keep the hashes of the identities that trained the encoder.
    """
    found = None if encoder is None else encoder_match.description_of(encoder)
    for name, each in given.items():
        recorded = recorded_encoder(each)
        encoder_match.require_same(found, recorded, f"`{name}`")
        found = found or recorded
    return found if check_overlap else without_hashes(found)


def require_sides(encoder: Mapping[str, Any] | None, has_sides: bool, advice: str = "") -> None:
    """Refuse samples without sides from an encoder that has a prompt for each."""
    if not has_sides and encoder_match.has_two_prompts(encoder):
        raise ValueError(f"{encoder_match.NEEDS_SIDES} {advice}".strip())


def require_prompt(given: Any, side: str) -> None:
    """Refuse `Embeddings` that were to be used as one side, and were embedded under the other side's prompt."""
    other = REFERENCE if side == PROBE else PROBE
    sides = given.get("sides") if isinstance(given, Mapping) else None
    if sides is not None and encoder_match.has_two_prompts(recorded_encoder(given)) and other in normalise_sides(sides):
        raise ValueError(
            f"Some of these {side}s were embedded under the prompt of {other}s. Embed the {side}s by themselves, "
            f'with cove embed --side {side} or load_embeddings(..., side="{side}").'
        )


def why_unusable(doubts: Sequence[str], lacks_direction: bool = False) -> str:
    """Why a row cannot be searched or matched, or the empty string. A doubt that is no `Doubt` is its own reason."""
    reasons = "; ".join(filter(None, (_REASONS.get(doubt, doubt) for doubt in doubts)))
    return reasons or ("its embedding is missing, zero or not finite" if lacks_direction else "")


def embed_readable(encoder: Any, inputs: Any, batch_size: int, side: str) -> tuple[Any, Any]:
    """`embed_with_doubts` for the readable inputs, without the doubts that depend on the other inputs of the call."""
    from cove_lightning.encoders.encoder import embed_with_doubts  # it imports Lightning

    embeddings, batch = embed_with_doubts(encoder, inputs, batch_size, side, skip=True)
    batch.doubts = [sorted(set(each) - {Doubt.SHARED, Doubt.NOT_FINITE}) for each in batch.doubts]
    return embeddings, batch
