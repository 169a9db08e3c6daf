"""The guarantee and its conditions, in the words that every page uses."""

from collections.abc import Mapping
from typing import Any

from cove_lightning.core.rules.best_score import SearchRule, Strangers
from cove_lightning.report.render.elements import Text

CONDITIONS = [
    Text(condition, "item")
    for condition in (
        "Deployment identities are sampled and captured like calibration identities. Under a shift the FAR can be "
        "several times the one promised.",
        "Calibration identities are not enrolled, and did not train or choose the encoder.",
        "Impostors are random, and come one pair at a time. Spoofing and chosen look-alikes are not covered. A "
        "search through a gallery needs its own guarantee, on the share of strangers that get a match (the FPIR).",
        "The method's paper tested objects, birds, cars, garments and landmarks, not faces, voices or text. Consent "
        "and fairness in verifying people lie outside the guarantee.",
    )
]
VOID = Text("The promise below does not hold: some of its identities trained the encoder.", "warning")
CREDIT = Text(
    'COVE is from Salim Khazem, "Identities, Not Pairs: Distribution-Free False-Accept Control for Embedding-Based '
    'Verification", arXiv 2610.35277 (2026).',
    "note",
)


def promise(
    size: int, confidence: float | None = None, probe_in_calibration: bool = False, *, per_group: bool = False
) -> Text:
    """What calibrating on `size` identities promises."""
    pair = "an impostor pair from any one group, or any two," if per_group else "an impostor pair"
    opening = f"With {size:,} calibration identities, {pair} drawn like them is accepted at most at that FAR"
    if confidence is not None:
        each = " That holds for each group or pair of groups, not for all at once." if per_group else ""
        return Text(f"{opening}, for at least {100 * confidence:g}% of calibration sets.{each}")
    probe = ", even if the probe's identity is in calibration" if probe_in_calibration else ""
    return Text(
        f"{opening}, on average over calibration sets{probe}. Of single sets, 4 or 5 in 10 exceed that average."
    )


def layout(*, two_sided: bool, template_size: int | None, across_sessions: bool = False) -> list[Text]:
    """Return the sentences that say what a trial is, unless it is any two samples."""
    sentences = []
    if template_size:
        sentences.append(
            f"Each trial pairs a probe with a template, the mean of {template_size:,} samples. Deployment must build "
            "its templates in the same way."
        )
    elif two_sided:
        sentences.append("Each trial pairs a probe with a reference. Two probes or two references are not covered.")
    if across_sessions:
        sentences.append(
            "True matches span two sessions. The FAR is over all impostors, and may be higher within a session."
        )
    return [Text(" ".join(sentences))] if sentences else []


def about_verifier(manifest: Mapping[str, Any], size: int) -> list[Text]:
    """What a model card says of a verifier."""
    stored = manifest["promise"]
    use = Text(
        f"It decides pairs by the {manifest['score']} score, at {stored or 'the FAR that you ask for'}. It holds "
        "one embedding of each calibration identity."
    )
    return [
        use,
        promise(size, stored and stored.confidence, per_group=bool(manifest["groups"])),
        *layout(two_sided=manifest["probes"] is not None, template_size=manifest["template_size"]),
        *CONDITIONS,
    ]


def search_promise(rule: SearchRule) -> list[Text]:
    """What a gallery promises, and on what conditions."""
    sense = "on average" if rule.confidence is None else f"with a probability of {100 * rule.confidence:g}%"
    unsearched = "No search picked the identities that the gallery was built with, or that were added as unsearched."
    conditions = (
        rule.assumption,
        "The enrolled and calibration identities did not train or choose the encoder.",
        *([] if isinstance(rule, Strangers) else [unsearched]),
        "Strangers are random. An enrolled probe's match to the wrong identity is not covered, and is common with "
        "a weak encoder. An evaluation at this FPIR measures it.",
    )
    opening = f"A stranger gets a match at a rate of {rule.fpir:g} at most, {sense}, on these conditions:"
    return [Text(opening), *(Text(condition, "item") for condition in conditions)]


def about_gallery(size: int, score: str, rule: SearchRule) -> list[Text]:
    """What a model card says of a gallery."""
    use = Text(f"It searches {size:,} identities by the {score} score. It holds their names and embeddings.")
    return [use, *search_promise(rule)]
