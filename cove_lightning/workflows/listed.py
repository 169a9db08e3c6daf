"""The data behind a trial list: the identities that it names or, where those are not known, only its samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cove_lightning.core.rows import HEADERS, Rows
from cove_lightning.data.embeddings import Embedded
from cove_lightning.data.trial_lists import read_trials
from cove_lightning.evaluation.standard.trial_list import TrialList
from cove_lightning.workflows.entries import Opened, require_use_of_model
from cove_lightning.workflows.feedback import Feedback
from cove_lightning.workflows.inputs import Source, flag_warnings
from cove_lightning.workflows.requests import Embedding

# Published lists have a few wrong labels. More than this share means that the identities were read wrongly.
MOST_CONTRADICTED = 0.01


class Listed(Source):
    """Without identities, each row has its own name in their place, and only the list's figures can be had."""

    def __init__(self, name: str, trials: str, embedding: Embedding) -> None:
        reading, path = embedding.reading, Path(trials).expanduser()
        if limit := next(iter(reading.limits), None):
            raise ValueError(f"`{limit}` would leave out samples that `trials` names. Leave it out.")
        self._name, self._list = name, read_trials(path, reading.encoding)
        # Ignored identities stay in the listed trials, and the protocol leaves them out of all else.
        self._opened = opened = Opened(name, replace(embedding, reading=replace(reading, ignore_identities=None)))
        require_use_of_model([opened], embedding)
        opened.select(reading)
        entries, labels = opened.entries, dict(opened.entries.labels)
        if entries.ids is None:
            raise ValueError(f"{name} has no names for `trials` to refer to. Give its rows a column sample_id.")
        self.has_identities = "identities" in labels
        labels["sample_ids"] = entries.names
        identities = labels.setdefault("identities", entries.names)
        pairs = self._list.rows_among(entries.names, name)
        self._warnings = self._contradictions(identities, pairs) if self.has_identities else []
        behind = {identities[row] for row in np.unique(pairs).tolist()}
        self._rows = [row for row, identity in enumerate(identities) if identity in behind]
        self._labels = {key: [each[row] for row in self._rows] for key, each in labels.items()}
        self._description = {"trials": {"name": trials, "local": True}, "unlisted": len(identities) - len(self._rows)}
        self._samples: Source | None = None
        if not opened.is_embedded:
            columns = {HEADERS[key]: each for key, each in self._labels.items()}
            self._samples = opened.as_samples(self._rows, columns, None)

    def labels_only(self) -> Embedded | None:
        return self._samples.labels_only() if self._samples and self.has_identities else None

    def embed(self, feedback: Feedback) -> None:
        if self._samples:
            self._samples.embed(feedback)

    def load(self) -> Embedded:
        found = self._samples.load() if self._samples else self._saved()
        data = {"name": self._name, "local": True} | found.data | self._description
        return replace(found, data=data, warnings=[*found.warnings, *self._warnings])

    def previews(self, named: set[tuple[str, str]]) -> dict[str, dict[str, str]]:
        return self._samples.previews(named) if self._samples else {}

    def trials(self, rows: Rows, cohort: Rows | None) -> TrialList:
        """The list, on the rows that were loaded. `cohort` serves only where identities are not known."""
        pairs = self._list.rows_among(rows.sample_ids or (), f"what could be read of {self._name}")
        listed = (*pairs.T, self._list.same, self._list.folds)
        return TrialList.of(listed, rows.vectors, rows.sides, None if self.has_identities else cohort)

    def _saved(self) -> Embedded:
        self._opened.rows = self._rows
        found = self._opened.load()
        rows = Rows(found.vectors, **self._labels)
        return Embedded(
            rows, {"kind": "embeddings"}, found.encoder, warnings=flag_warnings(self._labels["sample_ids"], found.flags)
        )

    def _contradictions(self, identities: Sequence[str], pairs: np.ndarray) -> list[str]:
        agree = np.array([identities[first] == identities[second] for first, second in pairs.tolist()])
        if not len(wrong := np.flatnonzero(agree != self._list.same)):
            return []
        text = (
            f"Trials of {self._list.path} that contradict the identities of {self._name}: {len(wrong):,} of "
            f"{len(pairs):,}, the first on line {self._list.lines[wrong[0]]}."
        )
        if len(wrong) > max(1, MOST_CONTRADICTED * len(pairs)):
            raise ValueError(
                f"{text} Check the labels; a folder given as `data` must be the one that holds the identities' folders."
            )
        return [f"{text} The list's figures follow the list, and all others the identities."]
