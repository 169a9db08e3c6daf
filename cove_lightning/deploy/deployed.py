"""What a verifier and a gallery share: the record of their encoder, and being saved, loaded and pushed."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from cove_lightning.core import encoder_match
from cove_lightning.core.encoder_match import description_of
from cove_lightning.core.provenance import recorded_encoder
from cove_lightning.core.scoring import exact
from cove_lightning.core.warning_classes import GuaranteeWarning, warn
from cove_lightning.deploy.saved_units import Format, version_in
from cove_lightning.hub import card, remote, stored_model
from cove_lightning.hub.drafts import OUR_FOLDER, Draft, Part
from cove_lightning.overlap.record import Overlap
from cove_lightning.report.render import guarantee, pages
from cove_lightning.report.render.elements import Block, Text
from cove_lightning.storage import files


class Deployed:
    """The base of `Verifier` and `Gallery`: stored embeddings under one score, which later embeddings must fit.

    Attributes:
        encoder: The description of the encoder that made the embeddings, or None if that is not known.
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
        """Check that an encoder gives the same embeddings as the encoder that was recorded at calibration.

        Args:
            encoder: An `Encoder`, or its `description`.

        Raises:
            ValueError: If the two encoders differ, or none was recorded.
        """
        noun, recorded = self._format.noun, self.encoder
        if recorded is None:
            raise ValueError(f"This {noun} records no encoder. Calibrate it with `encoder=` to have it checked.")
        if hasattr(encoder, "backbone"):  # an `Encoder`, which can switch to the recorded decoding
            from cove_lightning.encoders.encoder import differences_from

            found = differences_from(encoder, recorded)
        else:
            found = encoder_match.differences(recorded, description_of(encoder))
        if found:
            # Only the description makes load_encoder build a model as release 0.1 did.
            is_rebuilt = encoder_match.loading_of(recorded) == 1 and recorded.get("library") != "torch"
            how = f", which load_encoder({noun}.encoder) loads" if is_rebuilt else ""
            raise ValueError(
                f"This {noun} was calibrated with {self._encoder_name}, and cannot be used with "
                f"{description_of(encoder).get('name') or 'this encoder'}: it has {'; '.join(found)}. Use the same "
                f"encoder{how}, or calibrate again."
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
        """Load a verifier or gallery that `save_pretrained` or `push_to_hub` wrote. Its decisions are unchanged.

        Args:
            source: A folder, or the `owner/name` of a Hub repository.
            revision: A branch, tag or commit of that repository.
            token: A Hub token. By default it is that of `hf auth login` or `HF_TOKEN`.
            device: Where scores are computed. For an Apple GPU, which has no float64, that is the CPU.

        Raises:
            ValueError: If its files were damaged or edited, or are of a later release. Also if the Hub cannot say
                whether a cached copy is the latest, unless `revision` or offline mode asks for that copy.

        Warns:
            GuaranteeWarning: If any of its identities is known to have trained the encoder, as release 0.3 allowed.
        """
        manifest, tensors = cls._format.load(source, revision, token)
        loaded = cls.__new__(cls)
        device = "cpu" if torch.device(device).type == "mps" else device
        loaded._restore(manifest, {key: each.to(device) for key, each in tensors.items()})
        loaded._note_version(source, manifest.sha256)
        if loaded.overlap:
            warn(
                f"By their labels, identities of the {cls._format.noun} in {source} trained its encoder, "
                "so its guarantee does not hold. Build it again with other identities.",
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
        """Upload the verifier or gallery to a model repository, and add its guarantee to the model card.

        That sends its embeddings, from which inputs can be partly recovered. A gallery also sends every name, and a
        verifier only those of its groups. A local encoder's path is not sent.

        Args:
            repo_id: `owner/name`. It is created if it does not exist.
            private: Make a new repository private, and refuse one that is public.
            create_pr: Open a pull request instead of committing.
            dry_run: Read the repository and return the files, sending nothing.
            token: A Hub token. By default it is that of `hf auth login` or `HF_TOKEN`.

        Returns:
            The files, and the URL of the commit or the pull request.

        Raises:
            ValueError: If the repository is public and `private` is true, or if it holds a gallery that was changed
                since this one was loaded from it or pushed to it.
        """
        from cove_lightning.hub import client

        part, message = self._part(private=private), f"Add a COVE {self._format.noun}"
        push = client.push(repo_id, [part], message, private=private, create_pr=create_pr, dry_run=dry_run, token=token)
        if not (dry_run or create_pr):
            self._note_push(repo_id, push)
        return push

    def _part(self, *, private: bool, is_beside_encoder: bool = False) -> Part:
        """Return the part of a push that sends the files, and puts the guarantee and code that runs on the card."""
        form = self._format
        manifest, tensors, about = self._published()

        def add(draft: Draft) -> None:
            if private:
                draft.require_private()
            if (check := self._check_before_push(draft.repo_id)) and (present := draft.read(*form.pushed_manifests)):
                check(present)
            found = stored_model.differences(stored_model.saved_options(draft), self.encoder)
            is_beside = found == []
            encoder = _as_pushed(self.encoder, is_beside)
            is_found = is_beside or bool(encoder and (stored_model.is_named_whole(encoder) or encoder.get("beside")))
            if found and not is_found:
                raise ValueError(
                    f"The {form.noun} would not work with the model in {draft.repo_id}: its encoder has "
                    f"{'; '.join(found)}. Publish its `encoder` with it, or push it to another repository."
                )
            contents = form.pack(replace(manifest, encoder=encoder), tensors)
            # A repository of nothing else keeps the layout that every release reads.
            is_shared = (
                is_beside_encoder or stored_model.holds_model(draft) or form.pushed_manifests[1] in draft.present
            )
            place = OUR_FOLDER if is_shared else ""
            earlier = [*form.pushed_manifests, form.units_pattern, OUR_FOLDER + form.units_pattern]
            draft.replace(earlier, {place + name: content for name, content in contents.items()})

            code = card.python_block(self._example(draft.repo_id, encoder if is_found else None))
            made_by = Text(f"Its embeddings come from {stored_model.encoder_phrase(self.encoder, draft)}.")
            blocks = [made_by, *[guarantee.VOID] * bool(self.overlap), *about, guarantee.CREDIT]
            section = f"## COVE {form.noun}\n\n{code}\n\n{pages.to_markdown(blocks)}"
            draft.card = card.with_section(draft.card, form.noun, section, at_top=True)
            draft.card = card.with_metadata(draft.card, {"tags": [card.OWNER]})

        return add

    @classmethod
    def _require_fit(cls, draft: Draft) -> None:
        """Refuse a commit that takes away the model which the repository's verifier or gallery needs."""
        form = cls._format
        if set(form.pushed_manifests) & set(draft.files) or not (written := draft.read(*form.pushed_manifests)):
            return
        encoder = files.from_json(
            written, form.manifest, form.newest, f"{form.manifest_file} in {draft.repo_id}"
        ).encoder
        if encoder and not stored_model.is_named_whole(encoder) and stored_model.is_its_model(encoder, draft) is False:
            raise ValueError(
                f"{draft.repo_id} holds a {form.noun} of other weights or options, which would stop working. Give "
                f"a `{form.noun}` of the new encoder too, or publish to another repository."
            )

    def _note_push(self, repo_id: str, push: remote.Push) -> None:
        (written,) = (push.files[name] for name in self._format.pushed_manifests if name in push.files)
        self._note_version(repo_id, version_in(written), is_repository=True)

    def _example(self, repo_id: str, encoder: Mapping[str, Any] | None) -> str:
        """Return code for the card: on raw inputs if there is an `encoder` to be found, and else on embeddings."""
        raise NotImplementedError

    def _onnx_metadata(self, promise: Mapping[str, Any], about: Sequence[Block]) -> dict[str, Any]:
        """Return what an exported file says of itself."""
        texts = [each.text for each in (*[guarantee.VOID] * bool(self.overlap), *about) if isinstance(each, Text)]
        promise = {**promise, "score": self.score, "conditions": texts}
        return {"format_version": 1, "promise": promise, "encoder": remote.without_local_names(self.encoder)}

    def _note_version(self, source: str | os.PathLike[str], version: str, *, is_repository: bool = False) -> None:
        """Take note of the checksum of what was just read from a folder or a repository, or written there."""

    def _check_before_push(self, repo_id: str) -> Callable[[bytes], None] | None:
        """A function that refuses the manifest in a repository if a push must not replace it."""
        return None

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

    def _check_origin(self, given: Any) -> bool:
        """Refuse `Embeddings` that record another encoder, and return whether they record this one."""
        if not (self.encoder and (recorded := recorded_encoder(given))):
            return False
        self.check_encoder(recorded)
        return True

    def _other_encoder_error(self, name: str) -> ValueError:
        """The error for embeddings that record no encoder, and lie where the units do not."""
        noun = self._format.noun
        proof = " If that encoder did make them, give the inputs with `encoder`, or what load_embeddings returns."
        return ValueError(
            f"The {name} look like another encoder's: they are unlike all the embeddings of this {noun}, so its "
            f"guarantee cannot hold for them. Embed them with the encoder of this {noun} ({self._encoder_name}), or "
            f"calibrate again on embeddings like them.{proof if self.encoder else ''}"
        )

    def _check_embedder(self, encoder: Any) -> None:
        """Refuse an encoder of raw inputs that is not the recorded one."""
        if not hasattr(encoder, "backbone"):
            raise ValueError(
                f"To embed inputs, `encoder` must be an Encoder, found {type(encoder).__name__}. "
                + encoder_match.MAKE_ENCODER
            )
        if self.encoder is not None:
            self.check_encoder(encoder)
            return
        warn(
            f"This {self._format.noun} records no encoder, so it cannot check that this one made its embeddings. "
            "Calibrate it with `encoder=` to have that checked.",
            GuaranteeWarning,
        )


def _as_pushed(encoder: Mapping[str, Any] | None, is_beside: bool) -> dict[str, Any] | None:
    """Return a description without local names. One whose model is in the same repository names no other place."""
    public: dict[str, Any] | None = remote.without_local_names(encoder)
    if public is None:
        return None
    if is_beside or public.get("beside", {}).get("local"):
        public.pop("beside", None)
    if not is_beside:
        return public
    base = {"base_model": name} if (name := stored_model.base_model_in(public)) else {}
    kept = {key: value for key, value in public.items() if key not in ("checkpoint", "function", "revision", "commit")}
    return kept | base | {"name": None, "local": True}


def loading_code(kind: str, repo_id: str, with_encoder: bool) -> str:
    """Return the first lines of a card's code, which load a `Verifier` or a `Gallery` and perhaps its encoder."""
    lines = [f"from cove_lightning import {kind}{', load_encoder' * with_encoder}", ""]
    lines.append(f'{kind.lower()} = {kind}.from_pretrained("{repo_id}")')
    lines += [f"encoder = load_encoder({kind.lower()}.encoder)"] * with_encoder
    return "\n".join(lines)
