"""A source of images, clips or texts, which an encoder turns into rows through the cache."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import Any

import datasets
import torch

from cove_lightning.core import versions
from cove_lightning.core.rows import HEADERS, Rows, known_side
from cove_lightning.data import row_lists, schema, sources
from cove_lightning.data.embeddings import Embedded
from cove_lightning.encoders.inputs import CHANGED
from cove_lightning.workflows.feedback import Feedback, is_first_rank
from cove_lightning.workflows.inputs import Source
from cove_lightning.workflows.requests import DEFAULT_DATA, Embedding

DEFAULT_DATA_SIZE = 112
DEFAULT_ENCODERS = {
    "image": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "audio": "facebook/wav2vec2-base-960h",
}


@dataclass(frozen=True)
class _Part:
    """The rows that one prompt embeds, which are all of them unless each side has its own."""

    rows: list[int]
    encoder: Any
    cache: Any


class Samples(Source):
    """`get_encoder` gives the encoder where that is settled already, as it is for a saved verifier."""

    def __init__(
        self,
        name: str,
        embedding: Embedding,
        get_encoder: Callable[[], Any] | None = None,
        found: schema.Source | None = None,
    ) -> None:
        datasets.disable_progress_bars()
        self._name, self._options, self._get_encoder = name, embedding, get_encoder
        found = found or sources.read_source(name, embedding.reading)
        self._dataset, self._description = found.dataset, found.description
        self._modality = schema.modality_of(found.dataset)

    def labels_only(self) -> Embedded:
        return self._embedded(self._dataset, torch.ones(len(self._dataset), 1), {})

    def embed(self, feedback: Feedback) -> None:
        # Lightning is slow to import, so a mistake in the data is reported first.
        from cove_lightning.data.module import require_same_modality, require_sides

        dataset = self._dataset
        identities = len(set(schema.column(dataset, "identity")))
        name = " and ".join(filter(None, (self._name, self._options.reading.references)))
        feedback.say(f"{name}: {len(dataset):,} {self._modality} samples of {identities:,} identities.")
        if "terms" in self._description:
            feedback.say(self._description["terms"])
        versions.hide_loading_bars()
        self._encoder = self._get_encoder() if self._get_encoder else self._named_encoder(feedback)
        require_same_modality(self._encoder, self._modality)
        require_sides(self._encoder, dataset)
        self._recorded = self._encoder.description
        self._parts = self._by_prompt()
        reasons = self._fill(feedback)
        if CHANGED in reasons.values():
            feedback.say("Some files changed while they were being embedded, so they are read again.")
            reasons = self._fill(feedback)
        if reasons and is_first_rank():
            self._tell_of_unreadable(reasons, feedback)

    def _fill(self, feedback: Feedback) -> dict[int, str]:
        """Hash the samples and embed those that are not cached. Returns, by row, why some could not be read."""
        from cove_lightning.workflows.embedding import fill_cache

        self._hashes = list(schema.content_hashes(self._dataset))
        absent = "it is missing, or is not UTF-8 text" if self._modality == "text" else "the file is missing or locked"
        reasons = {row: absent for row, digest in enumerate(self._hashes) if digest is None}
        if reasons and not self._options.skip_unreadable:
            feedback.say(f"Missing samples: {len(reasons):,}. The run stops once the others are embedded and checked.")
        for part in self._parts:
            hashes = [self._hashes[row] for row in part.rows]
            samples = self._dataset.select(part.rows)
            failed = fill_cache(part.cache, part.encoder, samples, hashes, self._options.machine, feedback)
            # Equal inputs, such as all the empty ones, are tried only once.
            reasons |= {row: failed[digest] for row, digest in zip(part.rows, hashes, strict=True) if digest in failed}
        return reasons

    def _tell_of_unreadable(self, reasons: dict[int, str], feedback: Feedback) -> None:
        from cove_lightning.encoders.preprocessor import cannot_read

        names = schema.column(self._dataset, "sample_id")
        lines = [cannot_read(names[row], reasons[row]) for row in sorted(reasons)]
        told = row_lists.summary(f"Empty or unreadable samples in {self._name}", lines, self._parts[0].cache.root)
        if not self._options.skip_unreadable:
            advice = "Mend or remove these, or set `skip_unreadable=True`. Finished embeddings are kept."
            raise ValueError(f"{told}\n{advice}")
        for line in told.splitlines():
            feedback.say(f"Skipped. {line}")

    def load(self, *, unrounded: bool = False) -> Embedded:
        from cove_lightning.core.doubts import Doubt, messages
        from cove_lightning.encoders.preprocessor import count_cut

        readable: dict[int, str] = {}
        embeddings, flagged, cut = [], [], 0
        for part in self._parts:
            known = part.cache.hashes()
            own = {row: digest for row in part.rows if (digest := self._hashes[row]) and digest in known}
            if own:
                samples = schema.undecoded(self._dataset.select(list(own)))
                inputs = (each for batch in samples.iter(256) for each in batch[self._modality])
                preprocessor = part.encoder.preprocessor
                if self._modality == "text":
                    # An earlier release may have cached a text without a flag that it has now.
                    own_flags = [sorted(preprocessor.read(text, "a text").doubts) for text in inputs]
                    cut += sum(Doubt.CUT in each for each in own_flags)
                else:
                    own_flags = part.cache.doubts(list(own.values()))
                    cut += count_cut(preprocessor, inputs)
                embeddings.append(part.cache.read(list(own.values())))
                flagged += own_flags
                readable |= own
        if not readable:
            raise ValueError(f"No sample of {self._name} could be read.")
        rows, order = torch.tensor(list(readable)).sort()
        dataset, hashes = self._dataset.select(rows.tolist()), [readable[row] for row in rows.tolist()]
        owned = list(zip(schema.column(dataset, "identity"), hashes, strict=True))
        counts = {
            "sha256": sha256(repr(sorted(owned)).encode()).hexdigest(),
            "skipped": len(self._hashes) - len(readable),
            "shared_inputs": sum(each > 1 for each in Counter(digest for _, digest in set(owned)).values()),
            "cut": cut,
        }
        flagged = [flagged[place] for place in order.tolist()]
        doubts = messages(schema.column(dataset, "sample_id"), flagged)
        matrix = torch.cat(embeddings)[order] if embeddings[1:] else embeddings[0]
        each_row = {"flags": flagged, "unrounded": matrix if unrounded else None}
        return self._embedded(dataset, matrix, counts, encoder=self._recorded, warnings=doubts, **each_row)

    def previews(self, named: set[tuple[str, str]]) -> dict[str, dict[str, str]]:
        from cove_lightning.workflows.previews import previews

        return previews(self._dataset, named)

    def _by_prompt(self) -> list[_Part]:
        from cove_lightning.encoders.cache import EmbeddingCache
        from cove_lightning.encoders.encoder import of_side

        root, encoder = self._options.machine.cache_dir, self._encoder
        if not encoder.preprocessor.sides:
            return [_Part(list(range(len(self._dataset))), encoder, EmbeddingCache(root, encoder, self._recorded))]
        sides, parts = list(map(known_side, schema.column(self._dataset, "side"))), []
        for side in sorted(set(sides)):
            rows, view = [row for row, own in enumerate(sides) if own == side], of_side(encoder, side)
            parts.append(_Part(rows, view, EmbeddingCache(root, view, view.description)))
        return parts

    def _embedded(self, dataset: Any, embeddings: torch.Tensor, counts: dict[str, Any], **known: Any) -> Embedded:
        columns = {
            name: schema.column(dataset, name) for name in (*HEADERS.values(), "pool") if name in dataset.features
        }
        rows = Rows.of(embeddings, **{name: columns.get(header) for name, header in HEADERS.items()})
        return Embedded(rows, self._description | counts, pools=columns.get("pool"), **known)

    def _named_encoder(self, feedback: Feedback) -> Any:
        from cove_lightning.encoders.loading import load_encoder

        settings = asdict(self._options.model)
        if self._name == DEFAULT_DATA and settings["encoder"] is None:
            settings["image_size"] = settings["image_size"] or DEFAULT_DATA_SIZE
        name = settings.pop("encoder") or DEFAULT_ENCODERS[self._modality]
        feedback.say(f"Encoder: {name}.")
        return load_encoder(name, modality=self._modality, **settings)
