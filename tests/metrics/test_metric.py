import pickle
from functools import partial

import pytest
import torch
from matplotlib import pyplot
from modules import NoisyData, Passthrough, loader, trainer
from support import NOISY, noisy, one_hot
from torchmetrics import MetricCollection, MetricTracker
from torchmetrics.wrappers import Running

from cove_lightning import COVEFAR, COVECallback, COVEWarning, GuaranteeWarning, InputWarning, evaluate
from cove_lightning.evaluation.engine import loop


def expected(embeddings, identities, **options):
    options = NOISY | options
    return torch.tensor(evaluate(embeddings, identities, **options).result(options["far"]).tar)


def fed(metric, embeddings, identities, size=120):
    for start in range(0, len(embeddings), size):
        metric.update(embeddings[start : start + size], identities[start : start + size])
    return metric


@pytest.mark.parametrize("size", [1, 7, 120])
@pytest.mark.slow
def test_batching_and_order_change_nothing(size):
    embeddings, identities = noisy()
    order = torch.randperm(120, generator=torch.Generator().manual_seed(size))
    metric = fed(COVEFAR(**NOISY), embeddings[order], identities[order], size)
    assert torch.equal(metric.compute(), expected(embeddings, identities))
    assert metric.report(rules="all", diagnostics=False) == evaluate(embeddings, identities, rules="all", **NOISY)


@pytest.mark.parametrize(
    "options",
    [
        {"score": "csls"},
        {"score": "whitened"},
        {"score": "snorm", "cohort": (noisy(5, seed=3)[0], ["z"] * 15), "cohort_top_k": 5},
        {"confidence": 0.6},
        {"probe_in_calibration": True, "seed": 4},
        {"split": "fixed", "calibration": (noisy(30, seed=3)[0], range(100, 190))},
    ],
)
def test_options_mean_what_they_do_in_evaluate(options):
    assert fed(COVEFAR(**NOISY, **options), *noisy()).compute() == expected(*noisy(), **options) > 0


def test_small_batches_are_kept_in_few_pieces_even_in_a_shared_state():
    embeddings, identities = noisy()
    names = [f"line\n\r\u2028{identity}" for identity in identities.tolist()]
    collection = MetricCollection({"first": COVEFAR(**NOISY), "second": COVEFAR(**NOISY, seed=1)})
    for row in range(120):
        (collection if row % 3 == 2 else collection.update)(embeddings[row : row + 1], names[row : row + 1])
    assert collection.compute() == {"first": expected(embeddings, names), "second": expected(embeddings, names, seed=1)}
    assert len(collection["first"].vectors) < 64


def test_compute_scores_no_impostor_trial(monkeypatch):
    value = expected(*noisy())
    monkeypatch.setattr(loop, "Ladder", None)
    assert fed(COVEFAR(**NOISY), *noisy()).compute() == value


def test_calling_updates_and_keeps_neither_graph_nor_buffer():
    embeddings, identities = noisy()
    metric, buffer = COVEFAR(**NOISY), embeddings.clone().requires_grad_()
    assert metric(buffer, identities) is None
    buffer.data.zero_()
    assert metric.compute() == expected(embeddings, identities)


def test_a_refused_batch_loses_nothing():
    metric = fed(COVEFAR(**NOISY), *noisy())
    with pytest.raises(ValueError, match="3 and 16"):
        metric(torch.ones(2, 3), [1, 2])
    with pytest.raises(ValueError, match="2 embeddings but 1 identities"):
        metric(torch.ones(2, 16), [1])
    assert metric.compute() == expected(*noisy())


def test_text_identities_stay_apart():
    embeddings, identities = one_hot()
    names = ["007", "7", "zèbre", "Nadia", "7a", "7-1", *map(str, range(100, 114))]
    metric = fed(COVEFAR(far=0.01, num_calibration=13), embeddings, [names[each] for each in identities], 7)
    with pytest.warns(UserWarning, match="same embedding"):
        assert (metric.compute(), metric.report().counts.identities) == (1, 20)


@pytest.mark.parametrize(
    "change",
    [
        lambda metric: metric.clone(),
        lambda metric: pickle.loads(pickle.dumps(metric)),
        lambda metric: metric.to(torch.bfloat16),
        lambda metric: metric.set_dtype(torch.half),
        lambda metric: torch.nn.ModuleList([metric]).to(torch.float16)[0],
    ],
)
def test_state_survives(change):
    embeddings, identities = noisy()
    identities += 2**40
    metric = change(fed(COVEFAR(**NOISY), embeddings[:50], identities[:50]))
    assert fed(metric, embeddings[50:], identities[50:]).compute() == expected(embeddings, identities)


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_persistent_state_loads():
    saved, fresh = fed(COVEFAR(**NOISY), *noisy(), 50), COVEFAR(**NOISY)
    saved.persistent(True)
    fresh.load_state_dict(saved.state_dict())
    assert fresh.compute() == saved.compute()


def test_a_collection_updated_and_called_in_turn():
    embeddings, identities = noisy()
    collection = MetricCollection(
        {"loose": COVEFAR(far=0.2, num_calibration=20), "csls": COVEFAR(**NOISY, score="csls")}
    )
    for index, rows in enumerate(torch.arange(120).split(20)):
        (collection if index % 2 else collection.update)(embeddings[rows], identities[rows])
    assert len(collection.compute_groups) == 1
    assert collection.compute() == {
        "loose": expected(embeddings, identities, far=0.2),
        "csls": expected(embeddings, identities, score="csls"),
    }


def test_tracker_and_plot():
    tracker = MetricTracker(COVEFAR(**NOISY))
    for noise in (2.0, 0.5, 1.0):
        tracker.increment()
        tracker.update(*noisy(noise=noise))
    assert tracker.best_metric(return_step=True) == (expected(*noisy(noise=0.5)), 1)
    _, axes = fed(COVEFAR(**NOISY), *noisy()).plot()
    assert axes.lines[0].get_ydata()[0] == expected(*noisy())
    pyplot.close("all")


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize(
    ("embeddings", "identities", "cause"),
    [
        (noisy()[0].index_fill(0, torch.tensor(5), torch.nan), noisy()[1], "row 5"),
        (noisy()[0], [0] * 120, "Too few identities"),
        (noisy()[0], range(120), "single sample"),
        (*noisy(20), "13 calibration identities: 26 in all"),
        (torch.ones(120, 4), noisy()[1], "ties"),
        (torch.ones(0, 4), [], "no samples"),
    ],
)
def test_unusable_data_warns_and_gives_zero(embeddings, identities, cause):
    with pytest.warns(UserWarning, match=cause):
        assert fed(COVEFAR(far=0.01), embeddings, identities).compute() == 0


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_self_log_counts_each_epoch_alone_and_is_silent_in_the_sanity_check(precision):
    class Logging(Passthrough):
        def __init__(self):
            super().__init__(widths=(16, 6))
            self.metric = COVEFAR(**NOISY)

        def validation_step(self, batch, batch_idx):
            self.metric(**super().validation_step(batch, batch_idx))
            self.log("val_tar", self.metric)

    run = trainer(max_epochs=2, precision=precision)
    run.fit(Logging(), NoisyData())
    embeddings, identities = noisy()
    assert run.callback_metrics["val_tar"] == expected(embeddings[:, :6], identities)


def test_an_empty_batch_fixes_no_width():
    metric = COVEFAR(**NOISY)
    metric.update(torch.empty(0, 1), [])
    metric.update(*noisy())
    assert metric.compute() == pytest.approx(evaluate(*noisy(), **NOISY).result(0.05).tar)


def test_samples_that_arrive_twice_are_warned_of_or_counted_once():
    metric = fed(fed(COVEFAR(**NOISY), *noisy()), *noisy())
    with pytest.warns(UserWarning, match="same embedding as another sample of their identity: 120"):
        metric.compute()
    metric.reset()
    for _ in range(2):
        metric.update(*noisy(), sample_ids=range(120))
    assert metric.compute() == expected(*noisy(), sample_ids=range(120))


def test_a_dist_sync_fn_does_the_gathering():
    metric = COVEFAR(**NOISY, dist_sync_fn=lambda tensor, group: [tensor] * 2, distributed_available_fn=lambda: True)
    with pytest.warns(UserWarning, match="same embedding"):
        assert fed(metric, *noisy(), 50).report().counts.samples == 240
    with pytest.raises(ValueError, match="`dist_sync_fn`"):
        fed(COVEFAR(**NOISY, distributed_available_fn=lambda: True), *noisy()).compute()


@pytest.mark.parametrize("in_a_trainer", [False, True])
@pytest.mark.parametrize(
    ("far", "change", "category", "words"),
    [
        (1e-6, lambda rows, labels: (rows, labels), GuaranteeWarning, "unreachable"),
        (0.05, lambda rows, labels: (rows * torch.nan, labels), GuaranteeWarning, "NaN"),
        (0.05, lambda rows, labels: (rows, labels - 1), InputWarning, "no label"),
        (0.05, lambda rows, labels: (torch.ones_like(rows), labels), COVEWarning, "ties"),
    ],
)
def test_each_warning_has_its_opening_and_its_class(far, change, category, words, in_a_trainer):
    data = change(*noisy())
    options = NOISY | {"far": far, "draws": 2}
    run = partial(trainer(COVECallback(**options)).validate, Passthrough(), loader(*data), verbose=False)
    work, opening = (run, "COVECallback") if in_a_trainer else (fed(COVEFAR(**options), *data).compute, "COVEFAR: ")
    with pytest.warns(COVEWarning, match=f"^{opening}.*{words}") as caught:
        work()
    assert [each.category for each in caught if issubclass(each.category, COVEWarning)] == [category]


@pytest.mark.parametrize("window", [4, 6])
def test_a_running_window_scores_its_own_batches(window):
    embeddings, identities = noisy()
    metric = Running(COVEFAR(**NOISY), window=window)
    for index, rows in enumerate(torch.arange(120).split(20)):
        (metric if index % 2 else metric.update)(embeddings[rows], identities[rows])
    assert metric.compute() == expected(embeddings[-20 * window :], identities[-20 * window :]) > 0
