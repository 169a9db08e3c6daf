"""Later code logs a release's keys and gives its figures. test_manual.py runs the release's examples."""

import numpy as np
import pytest
import record_release as recording
from record_release import read_json, read_rows

pytestmark = pytest.mark.parametrize("release", recording.releases(), ids=lambda path: path.name)


@pytest.mark.slow
def test_the_callback_keeps_its_keys(release):
    rows = read_rows(release)
    for layout, then in read_json(release / "interface.json")["callback"].items():
        now = recording.logged(rows, layout)
        assert now["state_key"] == then["state_key"], layout
        assert set(then["keys"]) <= set(now["keys"]), layout
        assert set(then["reports"]) <= set(now["reports"]), layout


@pytest.mark.slow
def test_every_rule_score_and_split_gives_the_same_figures(release):
    rows = read_rows(release)
    for name, case in read_json(release / "figures.json").items():
        now = recording.figures(rows, case["options"])
        for key, figures in case["figures"].items():
            # NumPy 1 adds in another order, which moves the last digit of a mean.
            found, then = (np.array(each, dtype=float) for each in (now[key], figures))
            np.testing.assert_allclose(found, then, rtol=1e-14, err_msg=f"{name}: {key}")
