"""`publish`: an encoder, its report and its verifier in one commit."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cove_lightning.core import encoder_match
from cove_lightning.deploy.gallery.gallery import Gallery
from cove_lightning.deploy.verifier.verifier import Verifier
from cove_lightning.hub import client, remote, stored_model
from cove_lightning.hub.drafts import Part
from cove_lightning.report import sharing
from cove_lightning.report.report import Report

if TYPE_CHECKING:
    from cove_lightning.encoders.encoder import Encoder


def publish(
    repo_id: str,
    *,
    encoder: "Encoder | None" = None,
    report: Report | None = None,
    verifier: Verifier | None = None,
    gallery: Gallery | None = None,
    name: str = sharing.DEFAULT_NAME,
    base_model: str | None = None,
    samples: Sequence[Any] = (),
    private: bool = True,
    create_pr: bool = False,
    dry_run: bool = False,
    token: str | None = None,
) -> remote.Push:
    """Send an encoder, its report and its verifier to a model repository in one commit. Any may be left out.

    Whoever can read the repository can then run `Verifier.from_pretrained(repo_id)` and
    `load_encoder(verifier.encoder)`. A push that fails changes nothing.

    Args:
        repo_id: `owner/name`. It is created if it does not exist.
        encoder: An `Encoder`. A library's model is saved in that library's layout, and your own module as ONNX. It
            replaces the repository's model, and withdraws any earlier report of other weights.
        report: A `Report`, which goes on the card. No embeddings, previews, names or local paths are sent.
        verifier: A `Verifier`. It holds embeddings, from which inputs can be partly recovered.
        gallery: A `Gallery`. It holds embeddings and names.
        name: What the card calls the report's data. A push replaces the report of the same name.
        base_model: The repository that the encoder was trained from. By default it is read from the model.
        samples: A few real inputs, on which the ONNX export of your own module is checked too. They are not sent.
        private: Make a new repository private, and refuse to put a verifier or a gallery in a public one.
        create_pr: Open a pull request instead of committing.
        dry_run: Read the repository and return the files, sending nothing.
        token: A Hub token. By default it is that of `hf auth login` or `HF_TOKEN`.

    Returns:
        The files that were sent and deleted, and the URL of the commit or the pull request.

    Raises:
        ValueError: If the parts are of different encoders, if the repository holds a verifier or a gallery that needs
            its present model, or if your own module cannot be exported.
        OSError: If the Hub refuses or cannot be reached.
    """
    remote.check_repository(repo_id)
    given = {"encoder": encoder, "report": report, "verifier": verifier, "gallery": gallery}
    nouns = [noun for noun, each in given.items() if each is not None]
    _require_kinds(given, nouns)
    deployed = [each for each in (gallery, verifier) if each is not None]
    if encoder is None and (base_model or len(samples)):
        raise ValueError("`base_model` and `samples` belong to an `encoder`. Give that too, or leave them out.")
    if nouns == ["encoder"] and encoder is not None and encoder.backbone.is_cheap:
        raise ValueError(
            "This encoder has no weights, and loads by its name anywhere. Give a `verifier` or a `report`."
        )
    _require_one_encoder(encoder, report, deployed)

    folder = Path(tempfile.mkdtemp())
    try:
        parts: list[Part] = []
        if encoder is not None:
            from cove_lightning.encoders.sharing import encoder_part  # it brings Lightning

            parts.append(encoder_part(encoder, folder, base_model, samples))
        parts += [partial(sharing.add_report, report=report, name=name)] if report is not None else []
        parts += [each._part(private=private, is_beside_encoder=encoder is not None) for each in deployed]
        if encoder is not None:
            parts += [Verifier._require_fit, Gallery._require_fit, sharing.withdraw_other_reports]
        message = f"Publish the {', '.join(nouns)} with COVE"
        push = client.push(repo_id, parts, message, private=private, create_pr=create_pr, dry_run=dry_run, token=token)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(push.files, shutil.rmtree, folder, ignore_errors=True)
    for each in deployed if not (dry_run or create_pr) else ():
        each._note_push(repo_id, push)
    return push


def _require_kinds(given: dict[str, Any], nouns: list[str]) -> None:
    if not nouns:
        raise ValueError("There is nothing to publish. Give an `encoder`, a `report`, a `verifier` or a `gallery`.")
    if "encoder" in nouns:
        from cove_lightning.encoders.encoder import require_encoder

        require_encoder(given["encoder"])
    for noun, kind in (("report", Report), ("verifier", Verifier), ("gallery", Gallery)):
        if noun in nouns and not isinstance(given[noun], kind):
            loader = "load" if kind is Report else "from_pretrained"
            raise ValueError(
                f"`{noun}` must be a {kind.__name__}, found {type(given[noun]).__name__}. {kind.__name__}.{loader} "
                "reads a saved one."
            )


def _require_one_encoder(encoder: Any, report: Report | None, deployed: Sequence[Verifier | Gallery]) -> None:
    """Refuse parts that are known to be of different encoders."""
    for each in deployed if encoder is not None else ():
        each.check_encoder(encoder)
    known = [encoder.description] if encoder is not None else [each.encoder for each in deployed if each.encoder]
    if not known:
        return
    found = encoder_match.differences(known[0], known[-1])
    if report is not None:
        from cove_lightning.encoders.sharing import layers_of  # it brings Lightning

        held = stored_model.identity_of(known[0], stored_model.NO_LAYERS if encoder is None else layers_of(encoder))
        layers = stored_model.Layers(report.layer_hashes, report.counts.width)
        of_report = stored_model.differences(held, report.encoder, layers)
        if of_report is None and report.checkpoint and stored_model.is_named_whole(known[0]):
            of_report = [f"the weights of {report.checkpoint}"]
        found += of_report or []
    if found:
        raise ValueError(
            f"The parts are of different encoders: one has {'; '.join(found)}. Make them all with the encoder that "
            "you publish, as in `evaluate(**load_embeddings(data, encoder=encoder))`."
        )
