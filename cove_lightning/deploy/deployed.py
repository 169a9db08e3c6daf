"""What a verifier and a gallery share: the record of their encoder, and being saved, loaded and pushed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from cove_lightning.core import encoder_match
from cove_lightning.core.encoder_match import description_of
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import GuaranteeWarning, warn
from cove_lightning.deploy.saved_units import Format
from cove_lightning.hub import card, remote
from cove_lightning.overlap.answer import Overlap
from cove_lightning.report.render import guarantee, pages
from cove_lightning.report.render.elements import Block, Text


class Deployed:
    """Quantised units under one score, which later embeddings must fit.

    Attributes:
        encoder: The description of the encoder that made the units, if that is known.
        width: The number of values in an embedding.
        score: The name of the score.
    """

    _format: ClassVar[Format[Any]]
    encoder: dict[str, Any] | None
    width: int
    score: str

    @property
    def overlap(self) -> Overlap | None:
        """Whether its identities trained the encoder."""
        raise NotImplementedError

    def check_encoder(self, encoder: Any) -> None:
        """Raise a ValueError unless an `Encoder`, or its description, embeds as the one that calibrated did."""
        noun, recorded = self._format.noun, self.encoder
        if recorded is None:
            raise ValueError(f"This {noun} records no encoder. Calibrate it with `encoder=` to have it checked.")
        if hasattr(encoder, "backbone"):  # an `Encoder`, which can take up the recorded way of decoding
            from cove_lightning.encoders.encoder import differences_from

            found = differences_from(encoder, recorded)
        else:
            found = encoder_match.differences(recorded, description_of(encoder))
        if found:
            raise ValueError(
                f"This {noun} was calibrated with {self._encoder_name}, and cannot be used with "
                f"{description_of(encoder).get('name') or 'this encoder'}: it has {'; '.join(found)}. Use the same "
                "encoder, or calibrate again."
            )

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        device: str | torch.device = "cpu",
    ) -> Self:
        """Load what `save_pretrained` or `push_to_hub` wrote. It decides exactly as it did then.

        Args:
            source: A folder, or the `owner/name` of a Hub repository.
            revision: A branch, tag or commit of that repository.
            token: By default, that of `hf auth login` or `HF_TOKEN`.
            device: Where its products run.

        Raises:
            ValueError: If its files were damaged or edited, or are of a later release.

        Warns:
            GuaranteeWarning: If some of its identities are known to have trained the encoder, as 0.3 allowed.
        """
        manifest, tensors = cls._format.load(source, revision, token)
        loaded = cls.__new__(cls)
        loaded._restore(manifest, {key: each.to(device) for key, each in tensors.items()})
        if loaded.overlap:
            warn(
                f"By their labels, some identities of the {cls._format.noun} in {source} trained its encoder, "
                "so its guarantee does not hold. Build it again with others.",
                GuaranteeWarning,
            )
        return loaded

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        create_pr: bool = False,
        dry_run: bool = False,
        token: str | None = None,
    ) -> remote.Push:
        """Upload it to a model repository, with a section of the card that says what it promises.

        That sends its embeddings, from which inputs can be partly recovered. A gallery also sends every name, and a
        verifier only those of its groups. An encoder that lies on your disk goes without its name.

        Args:
            repo_id: `owner/name`. It is created if it does not exist.
            private: Applies to a new repository only.
            create_pr: Open a pull request instead of committing.
            dry_run: Read the repository and return the files, sending nothing.
            token: By default, that of `hf auth login` or `HF_TOKEN`.

        Returns:
            The files, and the URL of the commit or the pull request.
        """
        from cove_lightning.hub import client

        noun = self._format.noun
        manifest, tensors, about = self._published()
        public = replace(manifest, encoder=remote.without_local_names(manifest.encoder))
        made_by = Text(f"Its embeddings come from {(public.encoder or {}).get('name') or 'its own encoder'}.")
        void = [guarantee.VOID] if self.overlap else []
        section = pages.to_markdown([Text(f"COVE {noun}", "heading"), made_by, *void, *about, guarantee.CREDIT])
        return client.push(
            repo_id,
            self._format.pack(public, tensors),
            lambda text, _: card.with_section(text, noun, section),
            replaces=self._format.units_pattern,
            message=f"Add a COVE {noun}",
            private=private,
            create_pr=create_pr,
            dry_run=dry_run,
            token=token,
        )

    def _restore(self, manifest: Any, tensors: Mapping[str, Tensor]) -> None:
        """Become what a stored manifest and its tensors describe."""
        raise NotImplementedError

    def _published(self) -> tuple[Any, dict[str, Tensor], Sequence[Block]]:
        """The manifest and the tensors to push, and what the model card says of them."""
        raise NotImplementedError

    @property
    def _encoder_name(self) -> str:
        return (self.encoder or {}).get("name") or "an unnamed encoder"

    def _matrix(self, embeddings: Any, name: str) -> Tensor:
        """The argument `name` as a matrix, if it has the encoder's width."""
        matrix = exact.as_matrix(embeddings, name)
        if matrix.shape[1] != self.width:
            raise ValueError(
                f"The {name} have width {matrix.shape[1]}, but this {self._format.noun} was calibrated at width "
                f"{self.width} with {self._encoder_name}. Embed them with the same encoder."
            )
        return matrix

    def _check_origin(self, given: Any) -> None:
        """Refuse `Embeddings` that record another encoder."""
        if self.encoder and isinstance(given, Mapping) and (recorded := getattr(given, "encoder", None)):
            self.check_encoder(recorded)

    def _check_embedder(self, encoder: Any) -> None:
        """Refuse an encoder of raw inputs that is not the recorded one."""
        if not hasattr(encoder, "backbone"):
            raise ValueError(
                f"To embed inputs, `encoder` must be an Encoder, as load_encoder gives. Found {type(encoder).__name__}."
            )
        if self.encoder is not None:
            self.check_encoder(encoder)
            return
        warn(
            f"This {self._format.noun} records no encoder, so it cannot check that this one made its embeddings. "
            "Calibrate it with `encoder=` to have that checked.",
            GuaranteeWarning,
        )
