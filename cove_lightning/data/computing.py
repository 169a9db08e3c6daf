"""Embedding the samples of a source through the cache, and batches that cannot be cached."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cove_lightning.core import feedback
from cove_lightning.core.doubts import Doubt
from cove_lightning.core.launch import is_first_rank
from cove_lightning.data import schema
from cove_lightning.data.source import Source, with_copies_counted_once
from cove_lightning.data.tables import table_files
from cove_lightning.encoders import alike, preprocessed
from cove_lightning.encoders.cache import EmbeddingCache
from cove_lightning.encoders.embedding import fill_cache
from cove_lightning.encoders.encoder import Encoder, embed_preprocessed, embed_with_doubts, of_side
from cove_lightning.encoders.inputs.decoded import CHANGED
from cove_lightning.encoders.machine import Machine
from cove_lightning.encoders.preprocessor import Batch, cannot_read, require_fit

# A loader's batches are not cut again.
_WHOLE = 2**31


@dataclass(frozen=True)
class _Prompted:
    """The rows that one prompt embeds, which are all of them unless each side has its own."""

    rows: list[int]
    encoder: Encoder
    cache: EmbeddingCache


def embed(
    source: Source, encoder: Encoder, machine: Machine, *, side: str | None = None, skip: bool = False
) -> Callable[[], Source]:
    """Embed what the cache lacks of a source. Every rank calls this.

    Args:
        side: The side of all the samples, for an encoder with a prompt for each.
        skip: Leave out the samples that cannot be read, and do not stop.

    Returns:
        A function for the first rank alone, which reads the embedded source from the cache.
    """
    if side and encoder.preprocessor.sides:  # the label keeps them from being used as the other side's
        source = source.with_labels(sides=[side] * len(source))
    modality = schema.modality_of(source.dataset)
    require_fit(encoder, modality, "sides" in source.labels)
    samples = schema.undecoded(source.dataset).select_columns(modality)
    description = encoder.description
    source = replace(source, encoder=dict(description))
    if encoder.backbone.is_cheap:
        return partial(_without_cache, source, samples, encoder, skip)
    parts = [_Prompted(list(range(len(source))), encoder, EmbeddingCache(machine.cache_dir, encoder, description))]
    if encoder.preprocessor.sides:
        parts = [_under_prompt(source, encoder, each, machine) for each in sorted(set(source.labels["sides"]))]
    hashes, reasons = _fill(source, samples, parts, machine, skip)
    if CHANGED in reasons.values():
        feedback.say("Some files changed while they were being embedded, so they are read again.")
        hashes, reasons = _fill(source, samples, parts, machine, skip)
    if reasons and is_first_rank():
        # The list names samples, so it goes where only the user can read it.
        _tell_of_unreadable(source, reasons, skip, parts[0].cache.make_folder() if machine.add_to_cache else None)
    return partial(_from_cache, replace(source, unreadable=reasons), samples, parts, hashes)


def embed_batches(
    batches: Iterable[Any], encoder: Encoder, machine: Machine, skip: bool
) -> tuple[Source, list[Hashable]]:
    """Embed lists of raw inputs, or preprocessed batches, as they come and on one device.

    Returns:
        The readable rows as a source without labels. And for each of them, a key that its copies share, or None.
    """
    parts: list[Tensor] = []
    doubts: list[Any] = []
    contents: list[Hashable] = []
    unreadable: dict[int, str] = {}
    examples = preprocessed.examples_of(encoder.backbone)
    home = encoder._weights_device
    try:
        encoder.to(machine.scoring_device if machine.uses_cuda else home)
        for inputs in batches:
            if preprocessed.is_preprocessed(inputs):
                embeddings = embed_preprocessed(encoder, preprocessed.checked(inputs, examples), _WHOLE)
                known = Batch(doubts=[[]] * len(embeddings), contents=[None] * len(embeddings))
            else:
                embeddings, known = embed_with_doubts(encoder, inputs, _WHOLE, None, skip=True)
            unreadable |= {len(doubts) + len(unreadable) + row: why for row, why in known.unreadable.items()}
            parts += [embeddings.cpu()] if len(embeddings) else []
            doubts += known.doubts
            contents += known.contents
    finally:
        encoder.to(home)
    names = [f"sample {row}" for row in range(len(doubts) + len(unreadable))]
    source = Source(name="the data", names=names, encoder=dict(encoder.description), unreadable=unreadable)
    _tell_of_unreadable(source, unreadable, skip)
    if not parts:
        raise ValueError("No sample of the data could be read.")
    readable = source.take([row for row in range(len(names)) if row not in unreadable])
    return replace(readable, embeddings=torch.cat(parts), doubts=doubts), contents


def _tell_of_unreadable(source: Source, reasons: dict[int, str], skip: bool, cache: Path | None = None) -> None:
    if not reasons:
        return
    lines = [cannot_read(source.names[row], reasons[row]) for row in sorted(reasons)]
    told = table_files.summary(f"Empty or unreadable samples in {source.name}", lines, cache)
    if not skip:
        kept = " Finished embeddings are kept." if cache else ""
        raise ValueError(f"{told}\nFix or remove these, or set `skip_unreadable=True`.{kept}")
    for line in told.splitlines():
        feedback.say(f"Skipped. {line}")


def _without_cache(source: Source, samples: Any, encoder: Encoder, skip: bool) -> Source:
    """The embedded source, for an encoder of texts that is faster than the cache."""
    embeddings, known = embed_with_doubts(encoder, samples[:]["text"], 1, None, skip=True)
    _tell_of_unreadable(source, known.unreadable, skip)
    hashes = list(schema.content_hashes(samples))
    source = replace(source, unreadable=known.unreadable)
    return _embedded(source, {row: str(hashes[row]) for row in known.rows}, [embeddings], known.doubts)


def _under_prompt(source: Source, encoder: Encoder, side: str, machine: Machine) -> _Prompted:
    view = of_side(encoder, side)
    rows = [row for row, own in enumerate(source.labels["sides"]) if own == side]
    return _Prompted(rows, view, EmbeddingCache(machine.cache_dir, view, view.description))


def _fill(
    source: Source, samples: Any, parts: list[_Prompted], machine: Machine, skip: bool
) -> tuple[list[str | None], dict[int, str]]:
    """Embed the samples that are not cached. Return each sample's hash, and why each unreadable row failed."""
    hashes = list(schema.content_hashes(samples))
    absent = "it is missing, or is not UTF-8 text" if "text" in samples.features else "the file is missing or locked"
    reasons = {row: absent for row, digest in enumerate(hashes) if digest is None}
    if reasons and not skip:
        feedback.say(f"Missing samples: {len(reasons):,}. The run stops once the others are embedded and checked.")
    for part in parts:
        known = [(source.names[row], hashes[row]) for row in part.rows]
        failed = fill_cache(part.cache, part.encoder, samples.select(part.rows), known, machine)
        # Equal inputs, such as all the empty ones, are tried only once.
        reasons |= {row: failed[digest] for row in part.rows if (digest := hashes[row]) in failed}
    return hashes, reasons


def _from_cache(source: Source, samples: Any, parts: list[_Prompted], hashes: list[str | None]) -> Source:
    """The readable rows of a source with their embeddings and doubts."""
    readable: dict[int, str] = {}
    matrices = []
    doubts: list[Any] = []
    for part in parts:
        known, preprocessor = part.cache.hashes(), part.encoder.preprocessor
        own = {row: str(hashes[row]) for row in part.rows if hashes[row] in known}
        if not own:
            continue
        inputs = (each for batch in samples.select(list(own)).iter(256) for each in batch[part.encoder.modality])
        if part.encoder.modality == "text" or preprocessor.cut_after:
            # An earlier release may have cached an input that is cut, without that doubt.
            doubts += [sorted(preprocessor.read(each, "a cached input").doubts) for each in inputs]
        else:
            doubts += part.cache.doubts(list(own.values()))
        matrices.append(part.cache.read(list(own.values())))
        readable |= own
    found, encoder = _embedded(source, readable, matrices, doubts), parts[0].encoder
    # Two records may well have one text, so equal texts stay apart.
    if encoder.modality == "text" or not {"identities", "sample_ids"} <= set(found.labels):
        return found
    return with_copies_counted_once(found, _contents(found, [readable[row] for row in sorted(readable)], encoder))


def _contents(found: Source, hashes: list[str], encoder: Encoder) -> list[Hashable]:
    """A key for each image or clip, which is equal also where files differ only in their format or their tags."""
    contents: list[Hashable] = list(hashes)
    # Only the files that share their embedding with a different file need to be decoded.
    rows = [row for row, own in enumerate(alike.doubts_of(found.embeddings, hashes)) if Doubt.SHARED in own]
    preprocessor = encoder.preprocessor
    for row, sample in zip(rows, schema.undecoded(found.dataset).select(rows), strict=True):
        contents[row] = preprocessor.read(sample[encoder.modality], found.names[row]).content
    return contents


def _embedded(source: Source, readable: dict[int, str], matrices: list[Tensor], doubts: list[Any]) -> Source:
    """The rows that have a hash in `readable`, whose order the embeddings and doubts follow, and their counts."""
    if not readable:
        raise ValueError(f"No sample of {source.name} could be read.")
    rows, order = torch.tensor(list(readable)).sort()
    found = source.take(rows.tolist())
    identities = found.labels.get("identities", found.names)
    owned = list(zip(identities, (readable[row] for row in rows.tolist()), strict=True))
    counts = {
        "sha256": sha256(repr(sorted(owned)).encode()).hexdigest(),
        "skipped": len(source) - len(found),
        "shared_inputs": sum(each > 1 for each in Counter(digest for _, digest in set(owned)).values()),
        "cut": sum(Doubt.CUT in each for each in doubts),
    }
    return replace(
        found,
        embeddings=torch.cat(matrices)[order] if matrices[1:] else matrices[0],
        doubts=[doubts[place] for place in order.tolist()],
        description=source.description | counts,
    )
