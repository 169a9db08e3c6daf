"""Data and options that would give a wrong figure without a word."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from matplotlib.figure import Figure
from modules import Passthrough, loader, trainer
from support import NOISY, lay_out, noisy

from cove_lightning import COVEFAR, COVECallback, Gallery, InputWarning, Verifier, evaluate, plan
from cove_lightning.callbacks import loaders
from cove_lightning.report.render import plots, score_plots

FEW = NOISY | {"draws": 3}
KEY = "val_tar_far_5e_2"


@pytest.mark.parametrize("ids", [None, [*range(120)] * 2])
@pytest.mark.parametrize("more", [{"fpir": 0.3}, {"template_size": 2}])
def test_a_sample_on_both_sides_is_not_its_own_match(ids, more):
    embeddings, identities = noisy()
    data = embeddings.repeat(2, 1), identities.repeat(2)
    options = FEW | more | {"metrics": "all", "sides": ["query"] * 120 + ["gallery"] * 120, "sample_ids": ids}
    report = evaluate(*data, **options)
    assert report.metric_counts.genuine_pairs == (240 if "fpir" in more else 40)
    if ids:  # a session for each sample bars the same pairs
        apart = evaluate(*data, **options, sessions=ids)
        assert (report.results, report.searches) == (apart.results, apart.searches)
    if "fpir" in more:
        assert report.metrics["rank1"] == evaluate(embeddings, identities, **FEW, metrics="rank1").metrics["rank1"] < 1


def test_two_samples_may_share_an_id_across_sides():
    ids = np.arange(80) // 2
    report = evaluate(*noisy(each=2), **FEW, sides=["query", "gallery"] * 40, sample_ids=ids, metrics="eer")
    assert report.metric_counts.genuine_pairs == 40


def test_one_loader_as_both_sides():
    callback = COVECallback(**FEW, metrics="rank1", probe_loader=0, reference_loader=1)
    logged = trainer(callback).validate(Passthrough(), [loader(*noisy()), loader(*noisy())], verbose=False)[0]
    assert logged["val_rank1"] == pytest.approx(evaluate(*noisy(), **FEW, metrics="rank1").metrics["rank1"])


def test_a_listed_trial_of_a_sample_with_itself_is_left_out():
    with pytest.warns(InputWarning, match="with itself are left out: 1"):
        report = evaluate(noisy()[0], None, trials=([0, 0, 0], [0, 1, 5], [1, 1, 0]))
    assert report.trials.genuine_pairs == 1


@pytest.mark.parametrize(
    "limits", [{"max_steps": 5, "val_check_interval": 2}, {"max_epochs": 5, "check_val_every_n_epoch": 3}]
)
def test_the_last_validation_is_scored(limits):
    best = ModelCheckpoint("best", monitor=KEY, mode="max")
    trainer(COVECallback(**FEW, every_n_epochs=2), best, **limits).fit(Passthrough(), *[loader(*noisy())] * 2)
    assert best.best_model_path


def test_an_early_stop_before_any_score_warns():
    class Stalled(Passthrough):
        def on_validation_epoch_end(self):
            self.log("loss", 1.0)

    run = trainer(COVECallback(**FEW, every_n_epochs=5), EarlyStopping("loss", patience=1), max_epochs=9)
    with pytest.warns(UserWarning, match="every_n_epochs=5.*no validation was scored"):
        run.fit(Stalled(), loader(*noisy(4)), loader(*noisy()))


def test_a_lightning_without_the_private_loop_gives_a_warning(monkeypatch):
    # Lightning itself needs the name, so it is hidden from the callback alone.
    read = loaders.attrgetter
    monkeypatch.setattr(loaders, "attrgetter", lambda name: read(name.replace("_evaluation_loop", "_renamed")))
    assert not hasattr(Trainer, "_renamed")
    with pytest.warns(UserWarning, match="This version of Lightning"):
        logged = trainer(COVECallback(**FEW)).validate(Passthrough(), [loader(*noisy())] * 2, verbose=False)[0]
    assert logged["val_0_tar_far_5e_2"] == logged["val_1_tar_far_5e_2"] > 0


@pytest.mark.parametrize("kind", [COVECallback, COVEFAR])
def test_a_config_keeps_leading_zeros(kind):
    parser = ArgumentParser()
    parser.add_class_arguments(kind)
    assert parser.parse_string('ignore_identities: ["007", -1]').ignore_identities == ["007", -1]


def computed(embeddings, identities, **options):
    metric = COVEFAR(**FEW, **options)
    for rows in np.array_split(np.arange(len(embeddings)), 4):
        metric.update(embeddings[rows], identities[rows], sample_ids=rows)
    return metric.compute()


@pytest.mark.parametrize("use", [evaluate, computed])
def test_a_label_to_ignore_that_no_row_has(use):
    with pytest.warns(UserWarning, match=r"names \['007'\], which no row has"):
        use(*noisy(), ignore_identities=["007", 7])


@pytest.mark.parametrize("use", [evaluate, computed, Verifier.from_samples])
def test_packed_bits_are_told_from_quantised_numbers(use):
    embeddings, identities = (each.numpy() for each in noisy(width=256))
    packed = np.packbits(embeddings > 0, axis=1)
    for each in (packed, (packed - 128.0).astype(np.int8)):
        with pytest.warns(UserWarning, match="unpackbits"):
            use(each, identities)
    numbers = embeddings / np.abs(embeddings).max() * 127
    for each in (numbers.astype(np.int8), (numbers + 128).astype(np.uint8), (127 * np.tanh(embeddings / 1.6)).round()):
        use(each, identities)  # a warning would be an error


@pytest.mark.parametrize(
    "use", [plan, lambda **rate: evaluate(*noisy(), **rate), lambda **rate: Gallery(*noisy(), **rate)]
)
def test_an_absurd_fpir_is_refused_by_its_name(use):
    with pytest.raises(ValueError, match="fpir must be at least 1e-30"):
        use(fpir=1e-300)


def test_equal_rows_accept_nothing():
    report = evaluate(torch.ones(600, 4), torch.arange(600) // 2, far=0.01, draws=2, rules="bootstrap", fpir=0.1)
    assert report.result(0.01, "bootstrap").tar == report.search(0.1).dir == report.search(0.1).measured_fpir == 0


def test_the_labels_of_a_deep_det_plot_do_not_overlap():
    figure = Figure(plots.SINGLE, layout="constrained")
    axes = figure.subplots()
    score_plots.det_line(axes, SimpleNamespace(fars=[1e-7, 1e-3, 0.9], tars=[1e-5, 0.5, 0.99999]), label="curve")
    score_plots.det_axes(axes)
    figure.draw_without_rendering()
    for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) > 3
        assert not any(one.overlaps(other) for one, other in pairwise(boxes))


def test_a_cohort_never_holds_a_sample_that_is_scored():
    embeddings, identities = noisy(60)
    with pytest.raises(ValueError, match="2 rows of the cohort equal samples that are scored"):
        evaluate(embeddings[30:], identities[30:], score="csls", cohort=embeddings[:32], far=0.1)
    embeddings[::3] = embeddings[0]
    _, tried, cohort = lay_out(embeddings, identities, score="csls", far=(0.1,), draws=1)
    assert sorted(set(cohort % 3)) == [1, 2]
    assert len(cohort) == 24
    assert 0 in set(tried % 3)
