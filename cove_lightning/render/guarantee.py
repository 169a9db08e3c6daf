"""The guarantee and its conditions, in the words that every page uses."""

from cove_lightning.render.blocks import Text

CONDITIONS = [
    Text(condition, "item")
    for condition in (
        "Deployment identities are sampled and captured like calibration identities. Under a shift the FAR can be "
        "several times the level.",
        "Calibration identities are not enrolled, and did not train or choose the encoder.",
        "Impostors come by chance, one pair at a time. Spoofing and chosen look-alikes are not covered, and a query "
        "against a gallery of G expects G times the level in false accepts.",
        "The method's paper tested objects, birds, cars, garments and landmarks, not faces, voices or text. Consent "
        "and fairness in verifying people lie outside the guarantee.",
    )
]
CREDIT = Text(
    'COVE is from Salim Khazem, "Identities, Not Pairs: Distribution-Free False-Accept Control for Embedding-Based '
    'Verification", arXiv 2610.35277 (2026).',
    "note",
)


def promise(size: int, confidence: float | None = None, probe_in_calibration: bool = False) -> Text:
    """What calibrating on `size` identities promises."""
    opening = f"With {size:,} calibration identities, an impostor pair drawn like them is accepted at most at that FAR"
    if confidence is not None:
        return Text(f"{opening}, for at least {100 * confidence:g}% of calibration sets.")
    probe = ", even if the probe's identity is in calibration" if probe_in_calibration else ""
    return Text(
        f"{opening}, on average over calibration sets{probe}. Of single sets, 4 or 5 in 10 run over that average."
    )


def about_verifier(score: str, size: int) -> list[Text]:
    """What a model card says of a verifier."""
    use = Text(
        f"It decides pairs by the {score} score, at the FAR that you ask for. Load it with Verifier.from_pretrained in "
        "cove-lightning. It holds one embedding of each calibration identity."
    )
    return [use, promise(size), *CONDITIONS]
