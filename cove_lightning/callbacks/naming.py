"""Calling an epoch's identities and samples what the commands call them, so that both draw the same ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cove_lightning.callbacks.epochs import LoaderRows
from cove_lightning.core import batches
from cove_lightning.core.rows import Rows
from cove_lightning.data.stored_labels import StoredLabels, stored_labels


class Namer:
    """Renames rows after their data sets. It reads each data set once in a run."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._known: dict[int, tuple[Any, StoredLabels | None]] = {}

    def rename(
        self, rows: Mapping[int, Rows], gathered: Sequence[LoaderRows], loaders: Sequence[Any]
    ) -> dict[int, Rows] | None:
        """Return the rows of loaders that are scored together with class names, or None unless all can have them.

        Each argument is indexed by the loader's number.

        Raises:
            ValueError: If the loaders number their classes differently, and names cannot be trusted to mend that.
        """
        renamed, stores = {}, []
        for index, own in rows.items():
            stored = self._stored(index, getattr(loaders[index], "dataset", None), gathered[index].batch_key)
            places = gathered[index].positions
            positions = list(map(int, places)) if places and all(map(str.isdecimal, places)) else None
            if stored is None or not stored.describe(own.identities, positions):
                return None
            renamed[index] = self._renamed(own, stored, positions)
            stores.append(stored)
        if any(each.numbers is None and each.names != other.names for each in stores for other in stores):
            raise ValueError(
                "The loaders that are scored together have different `classes`, and it cannot be told whether their "
                "labels are numbered alike. Let the batch or the step give each identity's name."
            )
        return renamed

    def _stored(self, index: int, dataset: Any, key: batches.Key | None) -> StoredLabels | None:
        if key is None:
            return None
        if index not in self._known or self._known[index][0] is not dataset:
            self._known[index] = dataset, stored_labels(dataset, key)
        return self._known[index][1]

    def _renamed(self, rows: Rows, stored: StoredLabels, positions: list[int] | None) -> Rows:
        # An ignored label that names no class is a class's number, and must still be found.
        numbers = set(self._ignored).difference(stored.names.values())
        rows = replace(rows, identities=[each if each in numbers else stored.names[each] for each in rows.identities])
        if positions is None or not stored.sample_ids:
            return rows
        return replace(rows, sample_ids=[stored.sample_ids[position] for position in positions])
