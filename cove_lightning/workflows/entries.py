"""Embedding entries, so that each row can be traced to its entry whether or not all could be read."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from cove_lightning.core import exact, labels
from cove_lightning.core.rows import Rows
from cove_lightning.data.choices import Choices
from cove_lightning.data.embeddings import Embedded, holds_arrays
from cove_lightning.data.entries import Entries, read_entries
from cove_lightning.workflows.feedback import Feedback
from cove_lightning.workflows.inputs import Source, flag_warnings, require_no_model, require_same_encoder
from cove_lightning.workflows.requests import Embedding

IDENTITY_PER_ROW = (
    "Or set `identity_per_row=True` to take each row or file as an identity of its own. That assumes that no two are "
    "of one identity: a duplicate passes for a very close impostor, and a few of them can end all matching."
)


@dataclass(frozen=True)
class Loaded:
    """The quantised `vectors` of the entries at `rows`, with their flags if any are known."""

    rows: Sequence[int]
    vectors: Tensor
    flags: Sequence[Sequence[str]]
    encoder: dict[str, Any] | None
    unrounded: Any = None


class Opened:
    """A source of entries. Every rank calls `embed`, and then only the first calls `load`.

    The other options are those of `read_entries`.
    """

    def __init__(self, name: str, embedding: Embedding, *, unrounded: bool = False, **how: bool) -> None:
        self.name, self._options, self._unrounded = name, embedding, unrounded
        if not holds_arrays(Path(name).expanduser(), embedding.reading):
            import datasets

            datasets.disable_progress_bars()
        self.entries: Entries = read_entries(name, embedding.reading, **how)
        self.rows: Sequence[int] = range(len(self.entries.names))
        self._ready: Loaded | None = None
        if (saved := self.entries.saved) is not None:
            # The floats take twice the memory of the rounded rows, so they are let go at once.
            matrix = exact.as_matrix(saved.pop("embeddings"))
            kept = matrix if unrounded else None
            self._ready = Loaded(self.rows, exact.quantise(matrix), saved._flags, saved.encoder, kept)

    @property
    def is_embedded(self) -> bool:
        """Whether it needs no encoder."""
        return self._ready is not None

    @property
    def encoder(self) -> dict[str, Any] | None:
        """The encoder that saved embeddings record."""
        return self._ready.encoder if self._ready else None

    def own_identities(self) -> list[str]:
        """An identity for each entry, unlike any of another source."""
        return [f"{name} in {Path(self.name).name}" for name in self.entries.ids or self.entries.names]

    def select(self, reading: Choices, identities: Sequence[str] | None = None) -> None:
        """Leave out the entries that are ignored, and refuse damaged identities among the rest."""
        if (names := identities or self.entries.labels.get("identities")) is None:
            return
        if ignored := labels.ignored_labels(reading.ignore_identities):
            self.rows = labels.kept_rows(names, ignored)
        if not self.rows:
            raise ValueError(f"`ignore_identities` names every identity of {self.name}. Name fewer.")
        # The identities of pairs are named after their samples, which may be any text.
        if not reading.pair_columns and (damaged := labels.find_damage(set(names) - ignored)):
            raise ValueError(f"An identity of {self.name} is {damaged[1]}")

    def embed(self, side: str | None, get_encoder: Callable[[], Any] | None, feedback: Feedback) -> Any:
        """Embed what the cache lacks of the entries at `rows`, on one side if given. Returns the encoder that did."""
        if self._ready:
            return None
        # Each entry's number passes for its identity, and so comes back with its row.
        columns = {"identity": list(map(str, self.rows)), "sample_id": [self.entries.names[row] for row in self.rows]}
        if sides := [side] * len(self.entries.names) if side else self.entries.labels.get("sides"):
            columns["side"] = [sides[row] for row in self.rows]
        self._samples = self.as_samples(self.rows, columns, get_encoder)
        self._samples.embed(_WithoutIdentities(feedback))
        return self._samples._encoder

    def as_samples(self, rows: Sequence[int], columns: Mapping[str, Any], get_encoder: Callable[[], Any] | None) -> Any:
        """A source of the samples of some entries, under these columns of labels."""
        from cove_lightning.data import schema
        from cove_lightning.workflows.samples import Samples

        dataset = self.entries.samples.select(rows).flatten_indices(keep_in_memory=True)
        for header, column in columns.items():
            dataset = dataset.add_column(header, column)
        return Samples(self.name, self._options, get_encoder, schema.Source(dataset, self.entries.description))

    def load(self, recorded: Mapping[str, Any] | None = None) -> Loaded:
        """The rows of the entries that could be read. They must come from the `recorded` encoder, if both are known."""
        if (found := self._ready) is None:
            made = self._samples.load(unrounded=self._unrounded)
            rows = list(map(int, made.rows.identities))
            found = Loaded(rows, made.rows.vectors, made.flags, made.encoder, made.unrounded)
        elif len(self.rows) < len(found.rows):
            rows = list(self.rows)
            flags = found.flags and [found.flags[row] for row in rows]
            unrounded = None if found.unrounded is None else found.unrounded[rows]
            found = Loaded(rows, found.vectors[rows], flags, found.encoder, unrounded)
        require_same_encoder(recorded, found.encoder, self.name)
        return found

    def load_and_warn(self, recorded: Mapping[str, Any] | None = None) -> Loaded:
        """The same, where no report will tell of doubtful inputs."""
        found = self.load(recorded)
        for message in flag_warnings([self.entries.names[row] for row in found.rows], found.flags):
            warnings.warn(message, stacklevel=2)
        return found

    def files(self) -> Iterable[str | Path | None]:
        """The source, and the files that it holds or leads to."""
        path = Path(self.name).expanduser()
        yield from (path, self._options.reading.labels)
        yield from (path.parent / name for name in self.entries.files)
        if path.is_dir():
            yield from (path / name for name in self.entries.names)
        elif path.suffix.lower() in (".ark", ".scp"):
            yield from (*path.parent.glob("*.ark"), path.with_name("utt2spk"))


class OnePerRow(Source):
    """Data without labels, each of whose entries is taken as an identity."""

    def __init__(self, name: str, embedding: Embedding) -> None:
        self._opened = Opened(name, embedding, with_ids=True)
        require_use_of_model([self._opened], embedding)
        if "identities" in self._opened.entries.labels:
            raise ValueError(f"{name} has identities, which say more. Leave `identity_per_row` out.")
        self._labels = self._opened.entries.labels | {"identities": self._opened.own_identities()}

    def embed(self, feedback: Feedback) -> None:
        self._opened.embed(None, None, feedback)

    def load(self) -> Embedded:
        found = self._opened.load_and_warn()
        labels = {name: [each[row] for row in found.rows] for name, each in self._labels.items()}
        return Embedded(Rows(found.vectors, **labels), {}, found.encoder)


def lacks_identities(name: str, embedding: Embedding) -> bool:
    """Whether a source can be read, but has no identities."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return "identities" not in read_entries(name, embedding.reading, with_ids=True).labels
    except (ValueError, OSError):
        return False


class _WithoutIdentities(Feedback):
    """The count of identities would be that of the entries' numbers."""

    def __init__(self, feedback: Feedback) -> None:
        self._feedback = feedback

    def say(self, message: str) -> None:
        opening, counted, _ = message.rpartition(" samples of ")
        self._feedback.say(f"{opening} samples." if counted and message.endswith(" identities.") else message)

    def progress(self, label: str, total: int) -> Any:
        return self._feedback.progress(label, total)


def require_use_of_model(sources: Sequence[Opened], embedding: Embedding) -> None:
    """Refuse an encoder's options if none of the sources needs one."""
    if all(source.is_embedded for source in sources):
        require_no_model(sources[0].name, embedding)


def require_other_file(output: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    """Refuse to write over one of the inputs, under whatever name."""
    for path in (Path(each).expanduser() for each in inputs if each) if output.is_file() else ():
        if path.is_file() and output.samefile(path):
            raise ValueError(f"`output` would overwrite {path}, which is one of the inputs. Choose another file.")
