"""`cove export`."""

from cove_lightning.cli import console
from cove_lightning.cli.requests import Exporting
from cove_lightning.deploy.gallery.gallery import Gallery
from cove_lightning.deploy.verifier.verifier import Verifier


def run(options: Exporting) -> int:
    """Write a verifier's or a gallery's decision as one ONNX file."""
    if options.verifier and not options.gallery:
        verifier = Verifier.from_pretrained(options.verifier)
        path = verifier.export_onnx(options.output, far=options.far, confidence=options.confidence, rule=options.rule)
    elif options.gallery and not options.verifier:
        console.warn_of_idle(options, ["far", "confidence", "rule"], "with `gallery`, which has its own FPIR")
        path = Gallery.from_pretrained(options.gallery).export_onnx(options.output)
    else:
        raise ValueError("Give either `verifier` or `gallery`.")
    console.say(f"Saved {path}. It decides exactly on ONNX Runtime's CPU provider, and cannot tell a blank input.")
    return 0
