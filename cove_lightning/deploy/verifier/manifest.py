"""The content of verifier.json."""

from dataclasses import dataclass

from cove_lightning.deploy.saved_units import Format, Manifest
from cove_lightning.deploy.verifier.promise import Promise
from cove_lightning.overlap.answer import Overlap


@dataclass(frozen=True, kw_only=True)
class VerifierManifest(Manifest):
    """A verifier that uses a field which changes decisions, as all here do but the last two, is format 2.

    Under the whitened score it is format 3, and with a promise that has no FAR it is format 4.

    Attributes:
        probes, cohort_probes: With two sides, how many of the units, and of the cohort's, are probes. They come first.
        groups: Each unit's group, if the groups are calibrated apart.
        label_hashes: By these an audit knows the calibration identities. They are never pushed.
        overlap: Whether those identities trained the encoder, if they were looked up.
    """

    probes: int | None = None
    cohort_probes: int | None = None
    groups: list[str] | None = None
    template_size: int | None = None
    promise: Promise | None = None
    label_hashes: tuple[str, ...] = ()
    overlap: Overlap | None = None

    def format_needed(self) -> int:
        if self.promise and self.promise.far is None:
            return 4
        if self.is_whitened:
            return 3
        return 2 if self.probes is not None or self.groups or self.promise else super().format_needed()


VERIFIER = Format("verifier", VerifierManifest, newest=4, required="calibration")
