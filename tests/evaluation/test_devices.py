"""The metric, the callback, `evaluate` and matching give the CPU's results on a pretend CUDA or Apple GPU."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from modules import NoisyData, Passthrough, loader, trainer
from pretend_device import pretend
from support import NOISY, noisy

from cove_lightning import COVEFAR, COVECallback, Matching, compare, evaluate

SETTINGS = ["cuda", "cuda tf32 autocast", "cuda default", "mps", "mps autocast default"]
EMBEDDINGS, IDENTITIES = noisy(60, each=4)
ROWS = np.arange(240)
SIDES = np.where(ROWS % 2, "probe", "reference")
LAYOUTS = {
    "every rule": {"rules": "all", "confidence": 0.5, "diagnostics": True, "metrics": "all", "fpir": 0.2},
    "sides": {"sides": SIDES, "sessions": ROWS % 3, "score": "snorm", "fpir": 0.2, "metrics": "all"},
    "templates": {"template_size": 2, "score": "whitened", "sample_ids": ROWS // 2 * 2 + (ROWS > 3) * (ROWS % 2)},
    "groups": {"groups": IDENTITIES.numpy() % 2, "per_group": True, "score": "csls"},
    "shift": {"groups": IDENTITIES.numpy() % 2, "split": "group", "probe_in_calibration": True},
    "trials": {"trials": (ROWS[:-1], ROWS[1:], (IDENTITIES[:-1] == IDENTITIES[1:]).numpy())},
}


@contextmanager
def running_on(setting, **options):
    kind, *modes = setting.split()
    with ExitStack() as stack:
        gpu = stack.enter_context(pretend(kind, **options))
        if "tf32" in modes:
            stack.callback(torch.set_float32_matmul_precision, "highest")
            torch.set_float32_matmul_precision("high")
        if "autocast" in modes:
            stack.enter_context(torch.autocast(kind, torch.float16))
        if "default" in modes:
            stack.enter_context(torch.device(kind))
        yield gpu


def multiplied(gpu):
    return any("matmul" in name for name, _ in gpu.operations)


@pytest.mark.filterwarnings("ignore:1 rows repeat", "ignore:2 rows repeat")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluate(layout):
    options = {"far": 0.1, "draws": 2} | LAYOUTS[layout]
    expected = evaluate(EMBEDDINGS, IDENTITIES, **options)
    for setting in SETTINGS:
        with running_on(setting) as gpu:
            assert evaluate(EMBEDDINGS.to(gpu.device), IDENTITIES.to(gpu.device), **options) == expected, setting
            assert multiplied(gpu) == setting.startswith("cuda")
            if "default" in setting:
                assert evaluate(EMBEDDINGS.numpy(), IDENTITIES.numpy(), **options) == expected, setting


def test_screening_under_a_default_device():
    embeddings, identities = noisy(1100, each=2, width=96)
    expected = evaluate(embeddings, identities, far=1e-4, draws=2)
    with running_on("mps default"):
        assert evaluate(embeddings, identities, far=1e-4, draws=2) == expected


@pytest.mark.parametrize("setting", SETTINGS)
def test_compare_and_matching(setting):
    def results(rows):
        comparison = compare(rows, IDENTITIES, far=0.1, draws=2, score=["cosine", "whitened"])
        matchings = Matching(rows[::4], rows[1::4], fdr=0.2, review_size=20), Matching(rows, fdr=0.2, review_size=20)
        return comparison, [each.proposals.tolist() for each in matchings]

    expected = results(EMBEDDINGS)
    with running_on(setting) as gpu:
        assert results(EMBEDDINGS.to(gpu.device)) == expected


class Logging(Passthrough):
    def __init__(self):
        super().__init__()
        self.metric = COVEFAR(**NOISY, draws=3)

    def validation_step(self, batch, batch_idx):
        self.metric(**batch)
        self.log("metric", self.metric)
        return batch


def logged(module, data, accelerator, **options):
    callback = COVECallback(**NOISY, draws=3, save_embeddings=True)
    run = trainer(callback, accelerator=accelerator, max_epochs=1, **options)
    run.fit(module, loader(*noisy(4)), data)
    return {key: value.item() for key, value in run.callback_metrics.items()}, callback.report


@pytest.mark.slow
def test_the_metric_and_the_callback_in_fit():
    expected = logged(Logging(), NoisyData().val_dataloader(), "cpu", default_root_dir="cpu")
    for setting in ("cuda", "cuda tf32", "mps"):
        for precision in ("32-true", "bf16-mixed"):
            with running_on(setting) as gpu:
                options = {"precision": precision, "default_root_dir": f"{setting} {precision}"}
                assert logged(Logging(), NoisyData().val_dataloader(), gpu.device.type, **options) == expected
                assert multiplied(gpu) == setting.startswith("cuda")


@pytest.mark.slow
def test_a_card_needs_little_memory_and_one_without_any_leaves_the_work_to_the_cpu():
    embeddings, identities = noisy(2000)
    data = loader(embeddings, identities, batch_size=500)
    expected = logged(Logging(), data, "cpu", enable_checkpointing=False)
    with running_on("cuda") as gpu:
        assert logged(Logging(), data, "cuda", enable_checkpointing=False) == expected
    assert gpu.peak_bytes < 100 << 20
    with running_on("cuda", memory=1 << 20):
        assert logged(Logging(), data, "cuda", enable_checkpointing=False) == expected
        found = evaluate(embeddings.cuda(), identities, **NOISY, draws=3)
    assert found == evaluate(embeddings, identities, **NOISY, draws=3)
