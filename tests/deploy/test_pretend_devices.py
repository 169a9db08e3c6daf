"""On a pretend CUDA or Apple GPU, a verifier and a gallery answer as they do on the CPU."""

from contextlib import ExitStack, contextmanager
from dataclasses import asdict

import numpy as np
import pytest
import torch
from pretend_device import pretend
from support import noisy

from cove_lightning import Gallery, Verifier

EMBEDDINGS, IDENTITIES = (each.numpy() for each in noisy(150, width=24))
LAYOUTS = {
    "plain": {},
    "sides": {"sides": np.tile(["probe", "reference", "probe"], 150)},
    "templates": {},
    "groups": {"groups": IDENTITIES % 2},
}


def plain(*results):
    def listed(value):
        return value.cpu().tolist() if isinstance(value, torch.Tensor) else value

    return [{name: listed(value) for name, value in vars(each).items()} for each in results]


def verifying(device, score, layout):
    rows = torch.from_numpy(EMBEDDINGS).to(device)
    old, new = ({name: each[part] for name, each in LAYOUTS[layout].items()} for part in (slice(330), slice(330, None)))
    options = {"template_size": 2 if layout == "templates" else None, "per_group": layout == "groups"}
    built = Verifier.from_samples(rows[:330], IDENTITIES[:330], score=score, far=0.1, confidence=0.6, **old, **options)
    found = []
    for verifier in (built, Verifier.from_pretrained(built.save_pretrained("verifier"), device=device)):
        probes, references = rows[330::3], rows[331::3]
        if layout == "templates":
            references = verifier.template(rows[330:].reshape(-1, 3, 24)[:, 1:])
        groups = (new["groups"][::3],) * 2 if layout == "groups" else None
        found += plain(verifier.explain(probes, references, groups=groups))
        found += [
            call(probes, references, groups=groups).cpu().tolist() for call in (verifier.verify, verifier.p_value)
        ]
    found.append(asdict(verifier.audit(rows[330:], IDENTITIES[330:], **new)))
    return found


def searching(device, score, layout):
    rows = torch.from_numpy(EMBEDDINGS).to(device)
    cohort = {"embeddings": rows[360:]} | ({"sides": LAYOUTS[layout]["sides"][360:]} if layout == "sides" else {})
    calibration = (rows[1:300:3], IDENTITIES[1:300:3]) if layout == "sides" else None
    options = {"score": score, "cohort": None if score == "cosine" else cohort, "calibration": calibration}
    built = Gallery(rows[:180:3], IDENTITIES[:180:3], fpir=0.1, **options)
    found = []
    for gallery in (built, Gallery.from_pretrained(built.save_pretrained("gallery", replace=True), device=device)):
        gallery.add(rows[180:192], IDENTITIES[180:192])
        gallery.remove([0, 1])
        gallery.merge([2, 3])
        found += [
            *plain(gallery.search(rows[2:360:3], top_k=2), gallery.search(rows[14:15])),
            gallery.threshold_pairs(),
        ]
    return found


@contextmanager
def hasty(kind, is_default):
    """A pretend device under TF32 and autocast, which may be the default device too."""
    with ExitStack() as stack:
        stack.enter_context(pretend(kind))
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        stack.enter_context(torch.autocast(kind, torch.float16))
        if is_default:
            stack.enter_context(torch.device(kind))
        yield


@pytest.mark.parametrize(
    ("work", "layout", "score", "kind", "is_default"),
    [
        (verifying, "plain", "cosine", "cuda", False),
        (verifying, "plain", "snorm", "mps", False),
        (verifying, "sides", "csls", "cuda", True),
        (verifying, "templates", "whitened", "cuda", False),
        (verifying, "templates", "cosine", "mps", True),
        (verifying, "groups", "snorm", "cuda", True),
        (searching, "plain", "cosine", "cuda", True),
        (searching, "plain", "whitened", "mps", True),
        (searching, "sides", "snorm", "cuda", False),
        (searching, "sides", "csls", "mps", False),
    ],
)
def test_the_answers_are_those_of_the_cpu(work, layout, score, kind, is_default):
    expected = work("cpu", score, layout)
    with hasty(kind, is_default):
        assert work(kind, score, layout) == expected
