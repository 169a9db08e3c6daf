"""Error bars and intervals, each against its own formula."""

import numpy as np
import pytest
from support import NOISY, noisy

from cove_lightning import compare, evaluate
from cove_lightning.evaluation import reporting
from cove_lightning.evaluation.engine.ladder import Ladder
from cove_lightning.evaluation.engine.scored_trials import NOTHING, Accepted
from cove_lightning.evaluation.inputs import read_inputs
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.settings import Settings


def test_spreads_and_errors_are_those_of_a_sample_of_draws():
    row = evaluate(*noisy(), **NOISY, draws=4).result(0.05)
    for name in ("tar", "measured_far"):
        spread = np.std(getattr(row, f"{name}_by_draw"), ddof=1)
        assert (getattr(row, f"{name}_spread"), getattr(row, f"{name}_error")) == pytest.approx((spread, spread / 2))


@pytest.mark.parametrize("sides", [None, ["probe", "reference", "probe"] * 40])
def test_an_identitys_influence_on_the_far_is_what_leaving_it_out_changes(sides):
    embeddings, identities = noisy()
    data = read_inputs(Settings(), embeddings, identities, sides=sides).rows
    cell = Protocol(data, Settings()).whole
    impostors = Ladder(cell, cell.tried).trials(0)
    threshold = impostors.scores[200]
    accepted = [Accepted(impostors.count_above(threshold), NOTHING)]
    without = np.array([impostors.rates(np.arange(40) != each, accepted)[0] for each in impostors.members])
    assert impostors.influences(threshold) == pytest.approx(38 * (without.mean() - without))


def test_a_comparisons_interval_is_1_96_errors_of_both_kinds(monkeypatch):
    measured, measure = [], reporting.measure
    monkeypatch.setattr(
        reporting, "measure", lambda *given, **how: measured.append(measure(*given, **how)) or measured[-1]
    )
    embeddings, identities = noisy()
    outcome = compare({"a": embeddings, "b": embeddings[:, :8]}, identities, **NOISY, draws=9)
    by_draw = np.subtract(*(report.result(0.05).tar_by_draw for report in outcome.reports.values()))
    by_identities = np.subtract(*(each.reweighted[0.05].tars for each in measured))
    (gap,) = outcome.differences
    error = np.sqrt(by_draw.var(ddof=1) / 9 + by_identities.var(ddof=1))
    assert (gap.low, gap.high) == pytest.approx(by_draw.mean() + np.array([-1.96, 1.96]) * error, abs=1e-5)
