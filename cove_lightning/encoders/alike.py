"""Different inputs that an encoder embeds alike."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from cove_lightning.core.doubts import Doubt
from cove_lightning.core.encoder_match import fixed_bytes
from cove_lightning.core.warning_classes import GuaranteeWarning, warn
from cove_lightning.encoders.backbone import Backbone
from cove_lightning.encoders.fingerprint import fixed_inputs, try_embedding

# Between unit vectors. One input moves by less than this from one batch to another.
_SAME_EMBEDDING = 1e-5
# Pixels that are scaled twice differ by at most 2 in 128. The embeddings of untrained models lie only a little further.
_NEARLY_SAME_IMAGE = 0.015


def same_embedding(first: Tensor, second: Tensor) -> Tensor:
    """Row by row, whether two embeddings are as near as those of one input."""
    unit = partial(torch.nn.functional.normalize, dim=-1)
    same: Tensor = (unit(first) - unit(second)).norm(dim=-1) < _SAME_EMBEDDING
    return same


def doubts_of(embeddings: Tensor, contents: Sequence[Hashable], keys: Sequence[Hashable] = ()) -> list[list[Doubt]]:
    """The doubts that show only beside other inputs or in the embeddings.

    Args:
        contents: Equal where two inputs are the same.
        keys: Equal where two inputs reach the model as the same, which lowered precision hides in their embeddings.
    """
    if embeddings.is_meta:
        return [[] for _ in contents]
    embeddings = embeddings.cpu()
    doubts = [[] if finite else [Doubt.NOT_FINITE] for finite in embeddings.isfinite().all(dim=1).tolist()]
    units = torch.nn.functional.normalize(embeddings)
    # Equal rows are neighbours along any axis, which spares comparing every pair.
    order = (units * torch.from_numpy(fixed_bytes("order", units.shape[1]) - 127.5).float()).sum(dim=1).argsort()
    apart = ~(units[order].diff(dim=0).norm(dim=1) < _SAME_EMBEDDING)
    rows_by_key = defaultdict(list)
    for row, key in enumerate(keys):
        rows_by_key[key].append(row)
    sets = [*(run.tolist() for run in order.tensor_split(apart.nonzero().flatten() + 1)), *rows_by_key.values()]
    for row in {row for rows in sets if len({contents[row] for row in rows}) > 1 for row in rows}:
        doubts[row].append(Doubt.SHARED)
    return doubts


def check_encoder(backbone: Backbone, device: torch.device, name: str, *, is_recorded: bool) -> None:
    """Refuse a model that gives unrelated inputs one embedding, and warn of an image model that nearly does.

    It only warns where a stored verifier needs the model, and of a user's own text model, which may know no English.
    """
    recipe = backbone.recipe
    enough = _NEARLY_SAME_IMAGE if recipe.modality == "image" else _SAME_EMBEDDING
    if (spread := _spread(backbone, device, enough)) is None:
        return
    fault = (
        f"{name} embeds unrelated inputs alike: their unit embeddings lie within {spread:.1g} of each other, so it "
        "may accept any pair. Check its weights and its pooling, and that its inputs are not scaled twice."
    )
    if spread < _SAME_EMBEDDING and not is_recorded and not (recipe.is_own and recipe.modality == "text"):
        raise ValueError(fault)
    warn(fault, GuaranteeWarning)


def _spread(backbone: Backbone, device: torch.device, enough: float) -> float | None:
    """How far unrelated inputs lie from the first. None if that is far enough, or if the model cannot take them."""
    items = list(fixed_inputs(backbone.recipe))
    if backbone.recipe.modality == "image":
        # The fixed images are all grey on average, which is all that an untrained model may see of them.
        items = [Image.new("RGB", (224, 224), colour) for colour in ("yellow", "navy")] + items
    units: list[Tensor] = []
    spread = 0.0
    for item in items:
        output, is_embedding = try_embedding(backbone, item, device)
        if not is_embedding or not isinstance(output, Tensor) or output.is_meta or output.ndim != 2:
            return None
        output = output.cpu().double()  # an Apple GPU has no float64
        unit = output / output.norm()
        if not unit.isfinite().all() or (units and unit.shape != units[0].shape):
            return None
        units.append(unit)
        spread = max(spread, float((unit - units[0]).norm()))
        if spread >= enough:
            return None
    return spread
