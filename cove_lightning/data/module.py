"""`IdentityDataModule`: labelled samples, preprocessed for an encoder."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from cove_lightning.core import options
from cove_lightning.data import reading, schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.source import Source
from cove_lightning.encoders.collating import Collator, require_fit


class IdentityDataModule(LightningDataModule):
    """Batches of `inputs`, `identities`, `sample_ids` and perhaps `groups`, for validating and testing an `Encoder`.

    Args:
        data: What `load_data` takes, or a `datasets.Dataset` in its schema. A mapping of those, such as a benchmark's
            pools, gives one loader for each.
        train: Data of other identities, for `fit`.
        test: Other data for `test`, which otherwise uses `data`.
        encoder: Whose preprocessing to use. By default the Trainer's module, or the `Encoder` that it holds.
        data_options: The options of `load_data`.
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
        self.batch_size = options.whole("batch_size", batch_size, 1)
        self.num_workers = options.whole("num_workers", num_workers, 0)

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
        if self._given["train"] is None:
            raise ValueError("Fitting needs data of its own identities: give it as `train`.")
        return self._loader(self._given["train"], "train")

    def val_dataloader(self) -> Any:
        return self._loaders("data")

    def test_dataloader(self) -> Any:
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
        if key not in self._sources:
            named = isinstance(given, str | os.PathLike)
            choices = self._choices.for_other_sources if key == ("train",) else self._choices
            self._sources[key] = reading.read_samples(given, choices) if named else Source(given)
        dataset = schema.undecoded(self._sources[key].dataset)
        if "identity" not in dataset.column_names:
            raise ValueError(
                f"The data needs an identity column; found {dataset.column_names}. Rename its columns, or read it "
                "with `load_data`."
            )
        if "sample_id" not in dataset.column_names:
            dataset = schema.with_sample_ids(dataset)
            self._sources[key] = Source(dataset)
        encoder, modality, training = self._find_encoder(), schema.modality_of(dataset), key == ("train",)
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
            return self._encoder
        modules = self.trainer.lightning_module.modules() if self.trainer else ()
        found = [module for module in modules if hasattr(module, "preprocessor")]
        if len(found) != 1:
            raise ValueError(
                f"IdentityDataModule found {len(found)} encoders to preprocess for. Give one as `encoder`."
            )
        return found[0]
