"""Reading the embeddings and labels of one validation or test step."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cove_lightning.callbacks import loaders
from cove_lightning.core import batches
from cove_lightning.core.rows import Rows, label_columns_in
from cove_lightning.metrics.scoring import batch_rows

_MOST_LISTED = 12


class Tap:
    """Keeps what a submodule returns during the steps. Outside a validation or test epoch the module has no hook."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f'`embeddings` is the name of a submodule, such as "net.neck". Found {name!r:.60}.')
        self.name = name
        self.outputs: list[Any] = []
        self._hook: RemovableHandle | None = None

    def find_in(self, module: nn.Module) -> nn.Module:
        """Return the named submodule of `module`."""
        try:
            return module.get_submodule(self.name)
        except AttributeError:
            raise ValueError(
                f"`embeddings` is {self.name!r}, but {type(module).__name__} has no such submodule. "
                f"{_nearest_submodules(module, self.name)}"
            ) from None

    def attach(self, module: nn.Module) -> None:
        """Start to keep the outputs of the named submodule of `module`."""
        self.detach()
        self._hook = self.find_in(module).register_forward_hook(self._keep)

    def detach(self) -> None:
        """Remove the hook, and drop what it kept."""
        if self._hook is not None:
            self._hook.remove()
        self._hook = None
        self.outputs.clear()

    def _keep(self, submodule: nn.Module, inputs: Any, output: Any) -> None:
        # The next layer may work in place. torch.compile traces these lines, so they must stay this plain.
        self.outputs.append(output.clone() if isinstance(output, Tensor) else output)

    def take(self) -> Tensor | None:
        """Return the output of the step that has just ended, or None if the step did not call the submodule."""
        if len(self.outputs) > 1:
            raise ValueError(
                f"The step called {self.name} {len(self.outputs)} times, so it is not clear which output holds the "
                "embeddings. As `embeddings`, name a submodule that it calls once. Or leave that out, and return "
                "`(embeddings, labels)` from the step."
            )
        output = self.outputs[0] if self.outputs else None
        if self.outputs and not isinstance(output, Tensor):
            raise ValueError(
                f"{self.name} returned {batches.describe(output)}, and not a tensor. As `embeddings`, name a submodule "
                "that returns the embeddings alone. Or leave that out, and return `(embeddings, labels)` from the step."
            )
        return output


class StepReader:
    """Turns a step into rows, by the callback's options `embeddings`, `identities` and `extract`."""

    def __init__(
        self, embeddings: str | None, identities: batches.Key | None, extract: Callable[..., Any] | str | None
    ) -> None:
        if not isinstance(identities, str | int | None) or isinstance(identities, bool):
            raise ValueError(
                f'`identities` is a key of the batch, such as "pid", or a position in it. Found {identities!r:.60}.'
            )
        self.tap = None if embeddings is None else Tap(embeddings)
        self.identities = batches.as_key(identities)
        self.extract = None if extract is None else _resolve_function(extract)

    def start_step(self) -> None:
        """Forget the submodule's outputs from outside the step, such as those of another callback's calls."""
        if self.tap:
            self.tap.outputs.clear()

    def read(self, trainer: Any, module: Any, outputs: Any, batch: Any) -> Rows | None:
        """Return the step's rows on the CPU, or None for a batch of another task."""
        tapped = self.tap.take() if self.tap else None
        if self.tap and tapped is None:
            if len(loaders.named_loaders(trainer)) > 1:
                return None
            raise ValueError(self.explain_unusable(trainer, None))
        step = outputs if self.extract is None else self.extract(module, outputs, batch)
        if step is None and (self.extract or not self.tap):
            return None
        given = _as_mapping(step) if tapped is None else _labels_beside_tap(step)
        embeddings = given.get("embeddings") if tapped is None else tapped
        if embeddings is None:
            raise ValueError(self.explain_unusable(trainer, step))
        labels = batches.labels_of(given, self.identities)
        if "identities" not in labels:
            labels = self._labels_of_batch(batch) | labels
        return batch_rows({"embeddings": embeddings, **labels}).to("cpu")

    def _labels_of_batch(self, batch: Any) -> dict[str, Any]:
        labels = batches.labels_of(batch, self.identities)
        if batches.as_text(labels.get("identities")) is None:
            place = "where they usually are" if self.identities is None else f"at {self.identities!r}"
            raise ValueError(
                f"COVECallback found no identities from the step, and no integers or strings {place} in its batch, "
                f"which is {batches.describe(batch)}. Give their key or position as `identities`, or return "
                "`(embeddings, labels)` from the step."
            )
        return labels

    def batch_key(self, rows: Rows, batch: Any) -> batches.Key | None:
        """Return where a batch has the identities of its step, or None if its labels are others."""
        key = batches.identity_key(batch, self.identities)
        return key if batches.as_text(batches.value_at(batch, key)) == rows.identities else None

    def explain_unusable(self, trainer: Any, step: Any) -> str:
        """Say what a step gave in place of embeddings, and what to change."""
        name = f"{'test' if trainer.testing else 'validation'}_step"
        if self.tap:
            return (
                f"{name} never called {self.tap.name}. As `embeddings`, name a submodule that it calls, as "
                "`submodule(x)` and not `submodule.forward(x)`. If a compiled module ran without this callback before, "
                "call `torch.compiler.reset()` first."
            )
        wanted = 'COVECallback needs `(embeddings, labels)`, or a mapping with "embeddings", from'
        if self.extract is not None:
            return f"{wanted} `extract`, found {batches.describe(step)}."
        return (
            f"{wanted} {name}, found {batches.describe(step)}. Return one, or name the submodule that gives the "
            'embeddings, as in `embeddings="net"`.'
        )


def _as_mapping(step: Any) -> Mapping[str, Any]:
    """Return a step's output as a mapping. A bare tensor may be a loss or logits, and so is not taken."""
    if isinstance(step, list | tuple) and len(step) == 2 and getattr(step[0], "ndim", 0) > 0:
        return {"embeddings": step[0], "identities": step[1]}
    return step if isinstance(step, Mapping) else {}


def _labels_beside_tap(step: Any) -> Mapping[str, Any]:
    """Return the labels that a step gives under our own names. Its other keys were not written for us."""
    return label_columns_in(step) if isinstance(step, Mapping) else {}


def _nearest_submodules(module: nn.Module, name: str) -> str:
    """List the submodules of the last part of a dotted name that exists."""
    path: list[str] = []
    for part in name.split("."):
        if not isinstance(getattr(module, part, None), nn.Module):
            break
        module = getattr(module, part)
        path.append(part)
    module = module._modules.get("_orig_mod") or module
    children = [".".join([*path, child]) for child, _ in module.named_children()]
    return f"It has {', '.join(children[-_MOST_LISTED:])}." if children else f"{'.'.join(path) or 'It'} has none."


def _resolve_function(extract: Any) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(extract) if isinstance(extract, str) else extract
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"`extract` is {extract!r}, which cannot be imported: {error}.") from error
    if not callable(function):
        raise ValueError(f"`extract` must be a function or its dotted name, found {extract!r}.")
    return function
