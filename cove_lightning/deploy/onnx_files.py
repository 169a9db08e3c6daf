"""A verifier's or a gallery's decision as one ONNX file, with its promise and a few examples to test a runtime by."""

import json
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cove_lightning.core import hashing
from cove_lightning.core.rules import Cove
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.calibration_set import CalibrationSet
from cove_lightning.core.scoring.scores import Units
from cove_lightning.storage import files

# One file holds 2 GiB at most. The rest is for the nodes and the examples.
MOST_BYTES = 2_100_000_000
EXAMPLES = 4
_HALVINGS = 20
Outputs = dict[str, np.ndarray]


def require_ready(
    path: str | os.PathLike[str], like: Units, count: int, metadata: Mapping[str, Any], noun: str
) -> Path:
    """Refuse, before any work, an export of `count` units that could not be made or would replace another file."""
    width, score = like.vectors.shape[1], like.score
    of_score = 8 * width**2 if score.whitening else 0 if score.cohort is None else 4 * score.cohort.numel()
    size = count * (4 * width + 8 * like.statistics.shape[1] + 8) + of_score + len(json.dumps(metadata))
    if size > MOST_BYTES:
        raise ValueError(
            f"This {noun} takes {size / 1e9:.1f} GB as ONNX, and one file holds {MOST_BYTES / 1e9:g} GB. Serve it from "
            "Python, or give its `cosine_threshold()` to a vector database."
        )
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise ValueError("Exporting needs the onnx extra: run `pip install onnx onnxruntime`.")
    path = Path(path).expanduser()
    files.require_file(path)
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as stream:
            if b"cove-lightning" not in stream.read(32):  # the producer's name opens the file
                raise FileExistsError(f"{path} is no export of COVE's, and would be replaced. Choose another name.")
    return path


def export_verifier(
    calibration: CalibrationSet, rule: Cove, template_size: int | None, path: Any, metadata: Mapping[str, Any]
) -> Path:
    """Write the file of a verifier."""
    units = calibration.units
    path = require_ready(path, units, len(units), metadata, "verifier")
    anchors = _random_rows("anchors", (EXAMPLES, units.vectors.shape[1]))
    references = np.repeat(anchors[:, None], template_size, axis=1) if template_size else anchors

    def decide(probes: np.ndarray, references: np.ndarray) -> Outputs:
        if template_size:
            samples = exact.quantise(torch.from_numpy(references).flatten(0, 1)).reshape(references.shape)
            references = exact.pool_templates(samples).numpy()
        sides = (None, None) if units.is_reference is None else (False, True)
        left, right = (_units(units, *each) for each in zip((probes, references), sides, strict=True))
        scores = left.to_user_scale(left.score_pairs(right).cpu().numpy())
        return {"accepted": calibration.accepts(left, right, rule), "score": scores}

    probes = _edge_examples(anchors, lambda probes: decide(probes, references)["accepted"])
    inputs = {"probes": probes, "references": np.concatenate([references, references])}
    return _save(_verifier_model(calibration, rule, template_size), path, metadata, inputs, decide(**inputs))


def export_gallery(
    units: Units, numbers: np.ndarray, threshold: float, path: Path, metadata: Mapping[str, Any]
) -> Path:
    """Write the file of a gallery, whose samples are each of the identity of its number."""

    def decide(probes: np.ndarray) -> Outputs:
        scores = _units(units, probes, False).score_matrix(units).cpu().numpy()
        best = scores.max(axis=1)
        return {
            "matched": best > threshold,
            "score": units.to_user_scale(best),
            "identity": numbers[scores.argmax(axis=1)],
        }

    units = units.to_float()
    anchors = units.vectors[:EXAMPLES].cpu().double()
    if whitening := units.score.whitening:  # back to what a probe of that sample would be
        anchors = torch.linalg.solve(whitening.matrix.cpu(), anchors.T).T
        anchors = anchors * (exact.LONGEST / anchors.norm(dim=1, keepdim=True)) + whitening.mean.cpu()
    probes = _edge_examples(torch.nn.functional.normalize(anchors).numpy(), lambda probes: decide(probes)["matched"])
    return _save(_gallery_model(units, numbers, threshold), path, metadata, {"probes": probes}, decide(probes))


def _units(like: Units, rows: np.ndarray, is_reference: bool | None) -> Units:
    vectors = exact.quantise(torch.from_numpy(rows)).to(like.vectors.device)
    return like.score.units(vectors, None if is_reference is None else np.full(len(rows), is_reference)).to_float()


def _verifier_model(calibration: CalibrationSet, rule: Cove, template_size: int | None) -> Any:
    """Return the model that decides as `CalibrationSet.accepts` does."""
    from cove_lightning.deploy import onnx_ops as ops

    graph, units, shape = ops.Builder(), calibration.units, calibration.shape
    scorer, width = ops.Scorer(graph, units.score), units.vectors.shape[1]
    references = ops.pool_templates(graph, "references", template_size, width) if template_size else "references"
    # Both sides go through each step together. Stacking them also refuses unequal numbers of rows.
    stacked = graph("Concat", *(graph("Unsqueeze", each, [0]) for each in ("probes", references)), axis=0)
    both = ops.transformed(graph, stacked, units.score, width)
    sides = graph("Split", both, axis=0, outputs=2)
    dots = graph.sum(graph("Mul", *sides))
    if shape.probes is None:
        statistics = scorer.statistics(both, None)
        halves = [graph("Split", each, axis=0, outputs=2) for each in statistics]
        raw = scorer.adjust(dots, [each[0] for each in halves], [each[1] for each in halves])
        others = [scorer.against(both, statistics, units)]
    else:
        own = [scorer.statistics(each, is_reference) for each, is_reference in zip(sides, (False, True), strict=True)]
        raw = scorer.adjust(dots, *own)
        others = list(map(scorer.against, sides, own, (units[shape.probes :], units[: shape.probes])))

    def count(compare: str, cutoff: Any) -> str:
        """Count a pair's scores with the calibration set that pass a test."""
        sums = [graph("ReduceSum", graph.cast(graph(compare, each, cutoff), ops.FLOAT), [0, 2]) for each in others]
        return str(graph("Add", *sums) if sums[1:] else sums[0])

    # With a hub load of h, a pair ranks within the budget if it beats the calibration pair at the place budget - h.
    budget, floor = rule.budget(shape), rule.threshold(calibration)
    cutoffs = [calibration.kth(budget - load) for load in range(shape.max_hub_load + 1)]
    loads = graph.cast(count("GreaterOrEqual", raw), ops.INTEGER)
    accepted = graph("Greater", raw, graph("Gather", scorer.constant(cutoffs), loads))
    if (cap := rule.cap(shape)) is not None:
        accepted = graph(
            "And", accepted, graph("LessOrEqual", count("Greater", scorer.constant(floor)), np.float32(cap))
        )
    outputs = {"accepted": (accepted, ops.BOOL), "score": (scorer.to_user_scale(raw, width), ops.DOUBLE)}
    inputs: dict[str, Any] = {
        "probes": ["pairs", width],
        "references": ["pairs", *[template_size] * bool(template_size), width],
    }
    return graph.model(
        inputs, {name: (graph("Squeeze", each, [0]), kind) for name, (each, kind) in outputs.items()}, "pairs"
    )


def _gallery_model(units: Units, numbers: np.ndarray, threshold: float) -> Any:
    """Return the model that searches samples, each of the identity of its number. A tie goes to the earlier sample."""
    from cove_lightning.deploy import onnx_ops as ops

    graph = ops.Builder()
    scorer, width = ops.Scorer(graph, units.score), units.vectors.shape[1]
    probes = ops.transformed(graph, "probes", units.score, width)
    scores = scorer.against(probes, scorer.statistics(probes, False), units)
    nearest = graph("ArgMax", scores, axis=1)
    best = graph("GatherElements", scores, nearest, axis=1)
    identity = graph("Where", graph("Equal", best, best), graph("Gather", numbers.astype(np.int64), nearest), -1)
    outputs = {
        "matched": (graph("Greater", best, scorer.constant(threshold)), ops.BOOL),
        "score": (scorer.to_user_scale(best, width), ops.DOUBLE),
        "identity": (identity, ops.INTEGER),
    }
    return graph.model({"probes": ["probes", width]}, outputs, "probes")


def _edge_examples(anchors: np.ndarray, is_accepted: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return rows on both sides of the decision's edge, where a runtime that is not exact would show.

    Each anchor is mixed with seeded noise. `is_accepted` takes a row for each anchor.
    """
    noise = _random_rows("noise", anchors.shape)
    near, far = np.zeros((len(anchors), 1)), np.ones((len(anchors), 1))

    def mixed(share: np.ndarray) -> np.ndarray:
        return np.asarray((1 - share) * anchors + share * noise, dtype=np.float32)

    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        passed = is_accepted(mixed(middle))[:, None]
        near, far = np.where(passed, middle, near), np.where(passed, far, middle)
    return np.concatenate([mixed(near), mixed(far)])


def _random_rows(purpose: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return seeded float32 rows of length 1."""
    rows = hashing.generator("onnx examples", purpose).standard_normal(shape)
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True), dtype=np.float32)


def _save(model: Any, path: Path, metadata: Mapping[str, Any], inputs: Outputs, expected: Outputs) -> Path:
    """Write a model with its metadata and examples, once ONNX Runtime has given the examples their right outputs."""
    import onnx
    import onnxruntime

    examples = {"inputs": inputs, "outputs": expected}
    listed = {part: {name: each.tolist() for name, each in values.items()} for part, values in examples.items()}
    onnx.helper.set_model_props(
        model, {key: json.dumps(each) for key, each in {**metadata, "examples": listed}.items()}
    )
    content = model.SerializeToString()
    found = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(list(expected), inputs)
    if not all(map(np.array_equal, found, expected.values())):
        raise RuntimeError(
            f"ONNX Runtime {onnxruntime.__version__} does not decide exactly as COVE does on this machine."
        )
    files.write_file(path, content)
    return path
