"""The exact scores of `core/scoring` as ONNX nodes. Each step is the same arithmetic, in the same order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.scores import CSLS, CSLS_NEIGHBOURS, Score, SNorm

PRODUCER = "cove-lightning"
OPSET, IR_VERSION = 17, 8
FLOAT, DOUBLE, INTEGER, BOOL = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.BOOL
# A square is split at this power of two, so that both parts add up exactly in float64.
_SPLIT = 2.0**25


class Builder:
    """Collects nodes. `graph("Add", a, b)` adds one and names its output. Any input but a name is a constant."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = [f"{operator}_{len(self._nodes)}_{place}" for place in range(outputs)]
        self._nodes.append(helper.make_node(operator, list(map(self._name_of, inputs)), names, **attributes))
        return names if outputs > 1 else names[0]

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = value.cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return str(self._constants[-1].name)

    def cast(self, value: str, kind: int) -> str:
        """Add a node that converts a value to another type."""
        return str(self("Cast", value, to=kind))

    def sum(self, value: str) -> str:
        """Add a node that sums over the last axis, which stays. Only integers come out the same in any order."""
        return str(self("ReduceSum", value, [-1]))

    def model(self, inputs: Mapping[str, Sequence[Any]], outputs: Mapping[str, tuple[str, int]], rows: str) -> Any:
        """Return the model of float32 inputs of these shapes, whose outputs have one value for each of the `rows`."""
        for name, (value, _) in outputs.items():
            self._nodes.append(helper.make_node("Squeeze", [value, self._name_of([-1])], [name]))
        graph = helper.make_graph(
            self._nodes,
            PRODUCER,
            [helper.make_tensor_value_info(name, FLOAT, shape) for name, shape in inputs.items()],
            [helper.make_tensor_value_info(name, kind, [rows]) for name, (_, kind) in outputs.items()],
            self._constants,
        )
        versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": IR_VERSION}
        return helper.make_model(graph, producer_name=PRODUCER, **versions)


def quantise(graph: Builder, rows: str, width: int) -> str:
    """Add `exact.quantise` of float64 rows. A row that is zero, infinite or NaN gets a NaN, which every score keeps."""
    total, left = graph("Mul", rows, rows), width
    while left > 1:
        half = left // 2
        if left % 2:
            first, middle, last = graph("Split", total, [half, 1, half], axis=-1, outputs=3)
            total = graph("Concat", graph("Add", first, last), middle, axis=-1)
        else:
            total = graph("Add", *graph("Split", total, axis=-1, outputs=2))
        left -= half
    return str(graph("Round", graph("Mul", graph("Div", rows, graph("Sqrt", total)), exact.scale(width))))


def pool_templates(graph: Builder, samples: str, size: int, width: int) -> str:
    """Add `exact.pool_templates` of float32 `(templates, size, width)`."""
    total = graph("ReduceSum", quantise(graph, graph.cast(samples, DOUBLE), width), [1], keepdims=0)
    return graph.cast(graph("Div", total, size * exact.scale(width)), FLOAT)


def transformed(graph: Builder, embeddings: str, score: Score, width: int) -> str:
    """Add the float32 vectors that `score` takes for float32 embeddings: quantised, and whitened if it does so."""
    vectors = quantise(graph, graph.cast(embeddings, DOUBLE), width)
    if score.whitening is not None:
        centred = graph("Sub", vectors, score.whitening.mean)
        vectors = quantise(graph, graph("MatMul", centred, score.whitening.matrix), width)
    return graph.cast(vectors, FLOAT)


def products(graph: Builder, vectors: str, others: Tensor) -> str:
    """Add the exact dot products of vectors with stored ones."""
    return str(graph("MatMul", vectors, others.float().T.contiguous()))


@dataclass(frozen=True)
class Scorer:
    """Adds the nodes of one score. A unit's statistics are a list of columns, which is empty for a cosine."""

    graph: Builder
    score: Score

    def statistics(self, vectors: str, is_reference: bool | None) -> list[str]:
        """Add `Score.describe` of vectors of one side, or of no side."""
        score, graph = self.score, self.graph
        if score.is_cosine or score.cohort is None:
            return []
        cohort = score.cohort
        if is_reference is not None and score.cohort_is_reference is not None:
            cohort = cohort[np.flatnonzero(score.cohort_is_reference != is_reference).tolist()]
        dots, count = products(graph, vectors, cohort), len(cohort)
        if top_k := CSLS_NEIGHBOURS if isinstance(score, CSLS) else score.top_k:
            dots, count = graph("TopK", dots, [top_k], outputs=2)[0], top_k
        dots = graph.cast(dots, DOUBLE)
        return self._mean_and_deviation(dots, float(count)) if isinstance(score, SNorm) else [graph.sum(dots)]

    def _mean_and_deviation(self, dots: str, count: float) -> list[str]:
        graph = self.graph
        centre = graph("Floor", graph("Div", graph.sum(dots), count))
        steps = graph("Sub", dots, centre)
        offset = graph("Div", graph.sum(steps), count)
        squares = graph("Mul", steps, steps)
        high = graph("Mul", graph("Floor", graph("Div", squares, _SPLIT)), _SPLIT)
        total = graph("Add", graph.sum(high), graph.sum(graph("Sub", squares, high)))
        variance = graph("Sub", graph("Div", total, count), graph("Mul", offset, offset))
        return [graph("Add", centre, offset), graph("Sqrt", graph("Max", variance, 1.0))]

    def adjust(self, dots: str, left: Sequence[Any], right: Sequence[Any]) -> str:
        """Add `Score.adjust`. Its result is float32 for a cosine, and otherwise float64."""
        graph = self.graph
        if self.score.is_cosine:
            return dots
        dots = graph.cast(dots, DOUBLE)
        if isinstance(self.score, CSLS):
            return str(graph("Sub", graph("Sub", graph("Mul", dots, 2.0 * CSLS_NEIGHBOURS), left[0]), right[0]))
        return str(graph("Add", *(graph("Div", graph("Sub", dots, own[0]), own[1]) for own in (left, right))))

    def against(self, vectors: str, statistics: Sequence[str], units: Any) -> str:
        """Add the raw scores of vectors with stored `Units`."""
        return self.adjust(products(self.graph, vectors, units.vectors), statistics, list(units.statistics.T))

    def constant(self, raw: Any) -> np.ndarray:
        """Return raw scores in the type that `adjust` gives."""
        return np.asarray(raw, dtype=np.float32 if self.score.is_cosine else np.float64)

    def to_user_scale(self, raw: str, width: int) -> str:
        """Add `Units.to_user_scale`, as float64."""
        graph = self.graph
        scores = graph("Div", graph.cast(raw, DOUBLE), float(self.score.divisor(width)))
        for compare, bound in (("Greater", 1.0), ("Less", -1.0)) if self.score.is_cosine else ():
            scores = graph("Where", graph(compare, scores, bound), bound, scores)  # Clip need not keep a NaN
        return str(scores)
