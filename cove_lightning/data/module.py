"""`IdentityDataModule`: labelled samples, preprocessed for an encoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from cove_lightning.core import options
from cove_lightning.data import reading, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import Source, count_copies, counted_ids
from cove_lightning.data.tables import file_parts
from cove_lightning.encoders.encoder import require_encoder
from cove_lightning.encoders.preprocessor import Collator, require_fit


class IdentityDataModule(LightningDataModule):
    """Batches of `inputs`, `identities`, `sample_ids` and perhaps `groups`, for validating and testing an `Encoder`.

    Args:
        data: Whatever `load_data` takes or returns. A mapping of those, such as a benchmark's
            pools, gives one loader for each. A data set's `with_transform` is applied before the encoder's
            preprocessing. Images or clips of one content within an identity get one sample id, and so count once.
        train: Data of other identities, for `fit`.
        test: Other data for `test`, which otherwise uses `data`.
        encoder: Whose preprocessing to use. By default the Trainer's module, or the `Encoder` that it holds.
        batch_size: The number of samples in a batch.
        num_workers: The number of processes that decode samples for each loader.
        data_options: The keyword arguments of `load_data`, for data that `load_data` has not read yet.
    """

    def __init__(
        self,
        data: Any,
        *,
        train: Any = None,
        test: Any = None,
        encoder: Any = None,
        batch_size: int = 32,
        num_workers: int = 0,
        data_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._given = {"data": data, "train": train, "test": test}
        self._encoder = encoder
        self._choices = Choices(**data_options or {})
        self._sources: dict[tuple[str, ...], Source] = {}
        self.batch_size = options.check_integer("batch_size", batch_size, 1)
        self.num_workers = options.check_integer("num_workers", num_workers, 0)

    @property
    def description(self) -> dict[str, Any] | None:
        """What reports record of the data being evaluated, if it was given by name."""
        role = self._test_role if self.trainer and self.trainer.testing else "data"
        return (self._sources[role,].description or None) if (role,) in self._sources else None

    @property
    def training_identities(self) -> set[str]:
        """The identities of `train`, once its loader has been made."""
        source = self._sources.get(("train",))
        return set() if source is None else set(schema.column(source.dataset, "identity", allow_missing=True))

    def train_dataloader(self) -> DataLoader:
        """Return a shuffled loader of `train`."""
        if self._given["train"] is None:
            raise ValueError("Fitting needs training data, of other identities than `data`. Give it as `train`.")
        return self._loader(self._given["train"], "train")

    def val_dataloader(self) -> Any:
        """Return the loader of `data`, or a dict of loaders if `data` is a mapping."""
        return self._loaders("data")

    def test_dataloader(self) -> Any:
        """Return the loader, or the dict of loaders, of `test` or else of `data`."""
        return self._loaders(self._test_role)

    @property
    def _test_role(self) -> str:
        return "data" if self._given["test"] is None else "test"

    def _loaders(self, role: str) -> Any:
        given = self._given[role]
        if isinstance(given, Mapping):
            return {name: self._loader(each, role, name) for name, each in given.items()}
        return self._loader(given, role)

    def _loader(self, given: Any, *key: str) -> DataLoader:
        training = key == ("train",)
        if key not in self._sources:
            choices = self._choices.for_other_sources if training else self._choices
            is_in_schema = "identity" in (getattr(given, "column_names", None) or ())
            source = Source(given) if is_in_schema else reading.read_samples(given, choices)
            self._sources[key] = _prepared(source, training=training)
        dataset = self._sources[key].dataset
        encoder, modality = self._find_encoder(), schema.modality_of(dataset)
        require_fit(encoder, modality, "side" in dataset.column_names)
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            shuffle=training,
            num_workers=self.num_workers,
            collate_fn=Collator(encoder.preprocessor, modality),
            pin_memory=torch.cuda.is_available(),
            # Without its own generator a loader draws from the global one, even when it does not shuffle.
            generator=None if training else torch.Generator(),
        )

    def _find_encoder(self) -> Any:
        if self._encoder is not None:
            return require_encoder(self._encoder)
        modules = self.trainer.lightning_module.modules() if self.trainer else ()
        found = [module for module in modules if hasattr(module, "preprocessor")]
        if len(found) != 1:
            raise ValueError(
                f"IdentityDataModule found {len(found)} encoders to preprocess for. Give one as `encoder`."
            )
        return found[0]


def _prepared(source: Source, *, training: bool) -> Source:
    """A source whose rows are ready to be collated: with sample ids, and with the data set's own transform."""
    given, description = source.dataset, source.description
    dataset, modality = given.with_format(None), schema.modality_of(given)
    dataset = schema.with_sample_ids(dataset)
    has_transform = given.format["type"] == "custom"
    if not training and modality != "text":
        identities, own = (schema.column(dataset, name, allow_missing=True) for name in ("identity", "sample_id"))
        counted = counted_ids(identities, own, _contents(dataset, has_transform))
        if count := count_copies(identities, own, counted):
            dataset = dataset.remove_columns("sample_id").add_column("sample_id", counted)
            description = description and description | {"copies": count}
    dataset = _with_transform_of(given, dataset) if has_transform else schema.undecoded(dataset)
    return replace(source, dataset=dataset, description=description)


def _contents(dataset: Any, has_transform: bool) -> list[Any]:
    """A key for each image or clip, which its copies share."""
    hashes = list(schema.content_hashes(dataset))
    if has_transform:
        return schema.contents_under_transform(dataset, hashes, options.MODALITIES)
    parts = file_parts.part_columns(dataset.column_names, Choices())
    places = {name: dataset.select_columns(name)[:][name] for name in parts}
    file_parts.require_whole_files("the data set", places, [hashes], Choices())
    return hashes


def _with_transform_of(given: Any, dataset: Any) -> Any:
    """The data set under the transform that `with_transform` gave another one."""
    transform = partial(_transformed, given.format["format_kwargs"]["transform"])
    return dataset.with_transform(transform, columns=given.format["columns"], output_all_columns=True)


def _transformed(transform: Callable[[Any], Any], rows: Mapping[str, Any]) -> dict[str, Any]:
    """Apply a transform to rows, and put back the labels that it left out."""
    changed = transform(dict(rows))
    for modality in set(options.MODALITIES).intersection(rows):
        is_input = not any(isinstance(each, torch.Tensor | np.ndarray) for each in changed.get(modality, ()))
        if modality not in changed or not is_input or set(changed) - set(rows):
            raise ValueError(
                f"The data set's transform must return its {modality} column with images, texts or clips in it, and "
                "no tensors or new columns, since the encoder does its own preprocessing. Give that part of the "
                "transform to `Encoder(model, transform=...)`, or remove it with `with_format(None)`."
            )
    return {**rows, **changed}
