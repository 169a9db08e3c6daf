"""From a source of data to rows, whether it needs an encoder or not."""

from collections import Counter
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import Any

from cove_lightning.core.rows import HEADERS, Rows
from cove_lightning.data.choices import Choices
from cove_lightning.data.embeddings import Embedded, holds_embeddings, read_embeddings
from cove_lightning.workflows.feedback import SILENT, Feedback, is_first_rank
from cove_lightning.workflows.requests import DEFAULT_DATA, Embedding

DEFAULT_DATA_SIZE = 112
DEFAULT_ENCODERS = {
    "image": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "audio": "facebook/wav2vec2-base-960h",
}
LISTED_UNREADABLE = 10


@dataclass(frozen=True)
class Prepared:
    """Data whose embeddings are on disk. Every rank prepares, and only the first loads."""

    source: str
    choices: Choices
    dataset: Any = None
    description: Any = None
    encoder: Any = None
    cache: Any = None
    hashes: Any = None

    def load(self) -> Embedded:
        """The embeddings and labels of every readable sample."""
        if self.dataset is None:
            return read_embeddings(self.source, self.choices)
        from cove_lightning.data import schema

        known = self.cache.hashes()
        rows = [row for row, digest in enumerate(self.hashes) if digest in known]
        if not rows:
            raise ValueError(f"No sample of {self.source} could be read.")
        dataset, hashes = self.dataset.select(rows), [self.hashes[row] for row in rows]
        columns = {
            name: schema.column(dataset, name) for name in (*HEADERS.values(), "pool") if name in dataset.features
        }
        identities, labels = columns["identity"], {name: columns.get(header) for name, header in HEADERS.items()}
        content = sha256(repr(sorted(zip(identities, hashes, strict=True))).encode()).hexdigest()
        owners = Counter(digest for _, digest in set(zip(identities, hashes, strict=True)))
        counts = {"skipped": len(self.hashes) - len(rows), "shared_inputs": sum(each > 1 for each in owners.values())}
        data = self.description | {"sha256": content} | counts
        return Embedded(Rows.of(self.cache.read(hashes), **labels), data, self.encoder, columns.get("pool"))


def prepare(source: str, embedding: Embedding, feedback: Feedback = SILENT) -> Prepared:
    """Read the data and embed whatever of it the cache lacks."""
    choices, settings = embedding.reading, asdict(embedding.model)
    if holds_embeddings(source, choices):
        if given := [key for key, value in settings.items() if value and key != "precision"]:
            raise ValueError(f"{source} holds embeddings already. Leave `{given[0]}` out.")
        choices.require_applicable(source, "embeddings")
        return Prepared(source, choices)

    from cove_lightning.data import schema, sources

    quieten_libraries()
    found = sources.read_source(source, choices)
    # Lightning is slow to import, so a mistake in the data is reported first.
    from cove_lightning.data import module
    from cove_lightning.encoders.cache import EmbeddingCache
    from cove_lightning.encoders.loading import load_encoder
    from cove_lightning.workflows.embedding import fill_cache

    dataset, modality = found.dataset, schema.modality_of(found.dataset)
    name = settings.pop("encoder") or DEFAULT_ENCODERS[modality]
    if source == DEFAULT_DATA and embedding.model.encoder is None:
        settings["image_size"] = settings["image_size"] or DEFAULT_DATA_SIZE
    identities = len(set(schema.column(dataset, "identity")))
    feedback.say(f"{source}: {len(dataset):,} {modality} samples of {identities:,} identities. Encoder: {name}.")
    if "terms" in found.description:
        feedback.say(found.description["terms"])

    encoder = load_encoder(name, modality=modality, **settings)
    module.require_same_modality(encoder, modality)
    description = encoder.description
    cache, hashes = (
        EmbeddingCache(embedding.machine.cache_dir, encoder, description),
        list(schema.content_hashes(dataset)),
    )
    if None in hashes and not embedding.skip_unreadable:  # these are known at once, so do not embed the rest first
        absent = dataset.select([row for row, digest in enumerate(hashes) if digest is None])
        reason = "it is missing, or is not UTF-8 text" if modality == "text" else "the file is missing or locked"
        _refuse([f"Cannot read {sample}: {reason}." for sample in schema.column(absent, "sample_id")])
    unreadable = fill_cache(cache, encoder, dataset, hashes, embedding.machine, feedback)
    if unreadable and not embedding.skip_unreadable and is_first_rank():
        _refuse(unreadable)
    for message in unreadable:
        feedback.say(f"Skipped. {message}")
    return Prepared(source, choices, dataset, found.description, description, cache, hashes)


def quieten_libraries() -> None:
    """Hide the bars of steps that take a moment. Downloads keep theirs."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))


def _refuse(messages: list[str]) -> None:
    more = [f"And {len(messages) - LISTED_UNREADABLE:,} more."] if len(messages) > LISTED_UNREADABLE else []
    advice = "Mend or remove these, or set `skip_unreadable=True`. Finished embeddings are kept."
    raise ValueError("\n".join([*messages[:LISTED_UNREADABLE], *more, advice]))
