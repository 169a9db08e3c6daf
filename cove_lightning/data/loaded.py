"""`load_embeddings`, the `Embeddings` that it returns, and `split_by_identity`, which cuts those or any data set."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cove_lightning.core import doubts, provenance, roles
from cove_lightning.core.labels import as_labels
from cove_lightning.core.rows import HEADERS, check_side
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import reading
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.schema import column, modality_of
from cove_lightning.data.source import Source, take_rows
from cove_lightning.encoders.machine import Machine
from cove_lightning.storage import files, npz


class Embeddings(dict[str, Any]):
    """Embeddings and their labels, under the names of `evaluate`'s arguments. `load_embeddings` makes them.

    Unpack it into `evaluate`, or give it whole to a `Verifier` or a `Gallery`, in the place of embeddings. Either way
    they check its `encoder` and act on its `doubts`. A slice or a copy of the matrix has neither.

    Args:
        source: What a reader returned. Call `load_embeddings`, and not this constructor.

    Attributes:
        encoder: The description of the encoder that made them, if that is known.
        doubts: For each row, the signs that its embedding may not stand for its input, such as `blank`. It is empty
            where none are known.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(embeddings=source.embeddings, **source.counted_labels)
        if "identities" not in self and source.ids and source.ids != source.names:
            self["identities"] = source.ids  # rows that share an id are samples of one thing
        if listed := source.trials:
            self["trials"] = listed.among(source)
            self.setdefault("identities", None)
        self.encoder, self.doubts = source.encoder, source.doubts
        self._source = replace(source, dataset=None)
        listed_ids = source.labels["sample_ids"] if source.counted_ids else ()
        data = None if source.dataset is None else source.description | {"modality": modality_of(source.dataset)}
        known = provenance.Provenance(source.encoder, source.names, source.doubts, source.has_warned, listed_ids, data)
        provenance.record(self, known)
        provenance.record(source.embeddings, known)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy that is made the usual way would lose its provenance.
        return _with_columns, (self._source, dict(self))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the embeddings, labels, doubts and encoder description as `cove embed` does, and return the path.

        Args:
            path: The file to write, which ends in `.npz`.
        """
        path = require_npz(path)
        matrix = exact.as_matrix(self["embeddings"]).cpu()
        matrix = matrix if matrix.element_size() > 2 else matrix.float()  # NumPy has no bfloat16
        labels = {name: self.get(name) for name in HEADERS}
        counted, own = list(self._source.counted_ids), self._source.labels.get("sample_ids")
        if counted and isinstance(labels["sample_ids"], list) and labels["sample_ids"] in (counted, own):
            labels["sample_ids"] = own
        else:
            counted = []  # they do not hold for ids that the caller has changed
        files.write_file(path, npz.to_npz(matrix.numpy(), labels, self.encoder, self.doubts, counted))
        return path

    def matched_to(
        self,
        enrolled: "Embeddings",
        matches: str | os.PathLike[str],
        *,
        match_columns: Sequence[str] | None = None,
        unmatched_are_strangers: bool = False,
        encoding: str = Choices.encoding,
    ) -> "Embeddings":
        """Label these probes with identities from a table of matches, for use as a gallery's `calibration`.

        Args:
            enrolled: The embeddings that the gallery enrols. Both need ids, so read tables with `labelled=False`.
            matches: A table whose rows pair a probe's id with an enrolled id. It must be a random part of all matches.
            match_columns: Its column of these probes' ids, that of the enrolled ids, and perhaps one of labels.
            unmatched_are_strangers: Keep the probes that no match names, since they are known not to be enrolled.
            encoding: The text encoding of the table.

        Returns:
            The probes that may calibrate. A probe that is linked to several enrolled identities is left out.
        """
        from cove_lightning.data.tables.match_tables import matched_probes

        references = enrolled._source.with_labels(identities=enrolled.get("identities") or enrolled._source.ids)
        choices = Choices(match_columns=match_columns, encoding=encoding)
        return Embeddings(matched_probes(self._source, references, matches, choices, unmatched_are_strangers))


def load_embeddings(
    source: Any,
    *,
    encoder: Any = None,
    labelled: bool = True,
    side: str | None = None,
    trials: str | os.PathLike[str] | None = None,
    skip_unreadable: bool = False,
    **choices: Any,
) -> Embeddings:
    """Read saved embeddings or, given an encoder, embed any data through the cache, as the commands do.

    Args:
        source: An npz, safetensors, npy, ark or scp file, or a table with an embedding in each row. With `encoder`,
            whatever `load_data` takes, or a torch data set or loader whose inputs are preprocessed already.
        encoder: An `Encoder` for the samples. What it has embedded before comes from the cache, except for the
            images and tensors that a torch data set or a transform makes.
        labelled: Whether the rows must have identities. Without, a table's `id` column gives their `sample_ids`.
        side: Embed all the samples as `probe` or as `reference`, where the encoder has a prompt for each.
        trials: The file of a trial list. Only the identities that it names are kept.
        skip_unreadable: Leave out samples that cannot be read, and do not stop.
        **choices: How to read the source, such as `labels`, `identity_column` and `ignore_identities`. docs/data.md
            lists them all. With `encoder`, also `cache_dir`, `batch_size`, `num_workers` and `accelerator`.

    Returns:
        A dictionary for `evaluate(**saved)`, with `embeddings` of shape `(samples, width)`, and those of `identities`,
        `sample_ids`, `groups`, `sides`, `sessions` and `trials` that are known. Images or clips of one content within
        an identity share a sample id, and so count once, unless `labelled` is False.

    Raises:
        ValueError: If the source cannot be read, or holds samples and no encoder is given, or the reverse.
    """
    of_machine = {each.name: choices.pop(each.name) for each in fields(Machine) if each.name in choices}
    chosen, machine = Choices(**choices), Machine(**of_machine)
    for_encoder = [*of_machine, *["side"] * (side is not None), *["skip_unreadable"] * skip_unreadable]
    if encoder is None and for_encoder:
        raise ValueError(f"`{for_encoder[0]}` has no effect without `encoder`. Give that too, or leave it out.")
    if encoder is not None:
        from cove_lightning.data.computing import embed
        from cove_lightning.encoders.encoder import require_encoder

        require_encoder(encoder)
        side = side and check_side(side, "`side`")
    if reading.is_name(source):
        found = _read_named(source, chosen, trials, labelled=labelled, has_encoder=encoder is not None)
    elif encoder is None or trials is not None:
        raise ValueError(
            f"Found a {type(source).__name__}. Without `encoder`, and with `trials`, the data must be the name of a "
            "file. Embeddings that are in memory can go to `evaluate` as they are."
        )
    else:
        found = reading.read_object(source, chosen, encoder, machine, skip_unreadable)
    if encoder is not None:
        found = found if found.is_embedded else embed(found, encoder, machine, side=side, skip=skip_unreadable)()
        doubts.warn_about(found.names, found.doubts)
        found = replace(found, has_warned=True)
    saved = Embeddings(found)
    if not labelled and found.counted_ids:  # such rows are searched or enrolled, each under its own id
        saved["sample_ids"] = found.labels["sample_ids"]
    return saved


def _read_named(
    name: str | os.PathLike[str], choices: Choices, trials: Any, *, labelled: bool, has_encoder: bool
) -> Source:
    """Read a source that holds samples if there is an encoder, and otherwise embeddings."""
    if not has_encoder and Path(name).expanduser().is_dir():
        raise ValueError(f"{name} is a folder, not a file of embeddings. To embed its samples, give `encoder`.")
    if trials is None:
        naming = Naming.IDENTITIES if labelled else Naming.CATALOGUE
        found = reading.open_source(name, choices, naming, embedded=None if has_encoder else True)
        found = reading.selected(found, choices)
    else:
        from cove_lightning.data.trial_lists import read_with_trials

        found = read_with_trials(name, trials, choices)
        for message in found.trials.contradictions(found):
            warn(message, InputWarning)
    if found.is_embedded == has_encoder:
        cure = "embeddings already. Leave `encoder` out" if found.is_embedded else "samples. Give `encoder`"
        raise ValueError(f"{name} holds {cure}.")
    return found


def require_npz(path: str | os.PathLike[str]) -> Path:
    """The path of a file of embeddings that can be written and read again, and replaces no file of the user's."""
    if Path(path).suffix.lower() != ".npz":
        raise ValueError(f"The file of embeddings must end in .npz, or it could not be read back. Found {path}.")
    path = Path(path).expanduser()
    files.require_file(path)
    if path.is_file() and path.stat().st_size and not npz.is_ours(path):
        raise FileExistsError(
            f"{path} was not written by COVE, and would be replaced. Move it, or choose another name."
        )
    return path


def _select_rows(saved: Mapping[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    """Select rows of embeddings and their labels. `Embeddings` keep their doubts and their encoder's description."""
    columns = {name: take_rows(each if hasattr(each, "ndim") else list(each), rows) for name, each in saved.items()}
    if not isinstance(saved, Embeddings):
        return columns
    source = saved._source.take(rows)
    if saved["embeddings"] is saved._source.embeddings:
        columns["embeddings"] = source.embeddings  # this one has the provenance
    return _with_columns(source, columns)


def _with_columns(source: Source, columns: Mapping[str, Any]) -> Embeddings:
    """The embeddings of a source with the caller's columns, which may have been changed since they were read."""
    saved = Embeddings(source)
    saved.clear()
    saved.update(columns)
    return saved


def split_by_identity(data: Any, shares: Mapping[str, float], *, identities: Any = "identity", seed: int = 0) -> Any:
    """Cut a data set into parts that share no identity.

    Args:
        data: A `datasets.Dataset`, what `load_embeddings` returns, or anything with a length and indexing, such as a
            torch data set.
        shares: Each part's share of the identities, by name. They add up to 1.
        identities: The name of the identity column, or an identity for each row.
        seed: Picks the parts.

    Returns:
        A `datasets.DatasetDict` for a `datasets.Dataset`. For saved embeddings, a dict of parts in the form that
        `load_embeddings` gives. Otherwise a dict of torch `Subset`s.

    Example:
        >>> parts = split_by_identity(range(8), {"train": 0.75, "validation": 0.25}, identities=[0, 1, 2, 3] * 2)
        >>> len(parts["train"]), len(parts["validation"])
        (6, 2)
    """
    if isinstance(data, Mapping) and "embeddings" in data:
        return _split_saved(data, shares, identities, seed)
    import datasets
    from torch.utils.data import Subset

    tabular = isinstance(data, datasets.Dataset)
    if isinstance(identities, str) and not tabular:
        raise ValueError(
            f"{type(data).__name__} has no columns to name. Give an identity for each row as `identities`."
        )
    labels = column(data, identities) if isinstance(identities, str) else as_labels(identities, "identities", len(data))
    rows = roles.rows_by_role(labels, shares, seed)
    if tabular:
        return datasets.DatasetDict({name: data.select(part) for name, part in rows.items()})
    return {name: Subset(data, part) for name, part in rows.items()}


def _split_saved(saved: Mapping[str, Any], shares: Mapping[str, float], identities: Any, seed: int) -> dict[str, Any]:
    if isinstance(identities, str):
        key = {header: name for name, header in HEADERS.items()}.get(identities, identities)
        if key not in saved:
            raise ValueError(
                f"The embeddings have no {key}, only {', '.join(saved)}. Give an identity for each row as `identities`."
            )
        identities = saved[key]
    if "trials" in saved:
        raise ValueError(
            "A trial list refers to rows of the whole set. To split the embeddings, read them without `trials`."
        )
    labels = as_labels(identities, "identities", len(saved["embeddings"]))
    return {name: _select_rows(saved, rows) for name, rows in roles.rows_by_role(labels, shares, seed).items()}
