"""Figures on real embeddings, beside those that a brute force over every trial gave for the same protocol."""

import numpy as np
import pytest
from support import shared_file

from cove_lightning import evaluate


def assert_near(row, tar, error):
    assert abs(row.tar - tar) < 3 * np.hypot(row.tar_error, error)


def test_two_shops():
    report = evaluate(**np.load(shared_file("abt_buy_minilm.npz")), far=(1e-2, 1e-3, 1e-4), num_calibration=538)
    for far, tar, error in ((1e-2, 0.943, 0.001), (1e-3, 0.561, 0.003), (1e-4, 0.213, 0.002)):
        row = report.result(far)
        assert_near(row, tar, error)
        assert abs(row.measured_far - row.level) < 3 * row.measured_far_error


def test_templates_of_two(omniglot):
    row = evaluate(**omniglot, template_size=2, far=1e-3, num_calibration=800, draws=40).result(1e-3)
    assert_near(row, 0.143, 0.004)  # it varies with the choice of templates
    assert abs(row.measured_far - row.level) < 3 * row.measured_far_error


def test_the_capped_rule(omniglot):
    report = evaluate(**omniglot, confidence=0.95, far=1e-3, num_calibration=800, draws=40, rules="cove")
    assert_near(report.result(1e-3, "cove_capped"), 0.0637, 0.0003)
    assert_near(report.result(1e-3), 0.0343, 0.0003)


def test_each_alphabet_alone(omniglot):
    report = evaluate(**omniglot, per_group=True, far=(1e-2, 1e-3), num_calibration=800, draws=30, rules="cove")
    assert_near(report.result(1e-2), 0.091, 0.001)
    assert np.mean([row.measured_far / row.level for row in report.cells if row.level]) == pytest.approx(1, abs=0.15)
    assert not report.result(1e-3).reachable
