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
        """
        renamed = {}
        for index, own in rows.items():
            stored = self._stored(index, getattr(loaders[index], "dataset", None), gathered[index].batch_key)
            if stored is None or not stored.names.keys() >= set(own.identities):
                return None
            # A class of the user's own may have matched its numbers to those of another loader.
            if len(rows) > 1 and not stored.is_certain:
                return None
            renamed[index] = self._renamed(own, stored, gathered[index].positions)
        return renamed

    def _stored(self, index: int, dataset: Any, key: batches.Key | None) -> StoredLabels | None:
        if key is None:
            return None
        if index not in self._known or self._known[index][0] is not dataset:
            self._known[index] = dataset, stored_labels(dataset, key)
        return self._known[index][1]

    def _renamed(self, rows: Rows, stored: StoredLabels, positions: list[str] | None) -> Rows:
        # An ignored label that names no class is a class's number, and must still be found.
        numbers = set(self._ignored).difference(stored.names.values())
        rows = replace(rows, identities=[each if each in numbers else stored.names[each] for each in rows.identities])
        if positions is None or not stored.sample_ids:
            return rows
        return replace(rows, sample_ids=[stored.sample_ids[int(position)] for position in positions])
