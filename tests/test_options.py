"""Each option is declared once. The public signatures and the flags are held to that declaration."""

from dataclasses import fields, replace
from inspect import Parameter, signature

import numpy as np
import pytest

from cove_lightning import COVEFAR, COVECallback, evaluate, load_encoder, plan
from cove_lightning.cli.parser import COMMANDS, parse, parser_of
from cove_lightning.cli.requests import Model, Run
from cove_lightning.core.rows import HEADERS
from cove_lightning.evaluation.planning import Planning
from cove_lightning.evaluation.settings import Settings
from cove_lightning.report.records import Setup

MISSING = Parameter.empty
NO_STANDARD_METRICS = dict.fromkeys(("metrics", "target_prior", "miss_cost", "false_accept_cost"), MISSING)


def defaults(function):
    return {name: each.default for name, each in signature(function).parameters.items()}


@pytest.mark.parametrize(
    ("function", "declared", "otherwise"),
    [
        (evaluate, Settings, {}),
        (COVECallback, Settings, {"far": (1e-2, 1e-3), "split": None}),
        (
            COVEFAR,
            Settings,
            {"far": 1e-3, "rules": MISSING, "diagnostics": MISSING, "fpir": MISSING, "gallery_size": MISSING}
            | NO_STANDARD_METRICS,
        ),
        (plan, Planning, {}),
        (load_encoder, Model, {"encoder": MISSING}),
    ],
)
def test_a_signature_spells_out_every_option_with_its_default(function, declared, otherwise):
    expected = {each.name: each.default for each in fields(declared)} | otherwise
    assert {name: defaults(function).get(name, MISSING) for name in expected} == expected


@pytest.mark.parametrize("function", [evaluate, COVEFAR.update, COVEFAR.forward])
def test_every_column_of_labels_can_be_given(function):
    assert set(HEADERS) <= set(defaults(function))


def test_a_report_records_every_setting_that_its_rows_do_not_show():
    assert {each.name for each in fields(Settings)} - {each.name for each in fields(Setup)} == {
        "far",
        "rules",
        "diagnostics",
        "fpir",
        "gallery_size",
        "metrics",
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_a_flag_with_help(name):
    actions = {action.dest.removeprefix("no_"): action for action in parser_of(name)._actions}
    assert all(actions[each.name].help for _, each in COMMANDS[name].options.declared())


def test_flags_become_the_options_that_python_makes():
    assert parse("evaluate", []).planned == (Run.from_mapping({"devices": 1}),)
    flags = "--seed 3 --cohort 0.3 --num-calibration 20 10 --far 1e-2 --no-check-counts --devices 2 --rules all"
    (run,) = parse("evaluate", flags.split()).planned
    assert run.sweep == [Settings(seed=3, cohort=0.3, far=0.01, rules="all", num_calibration=m) for m in (20, 10)]
    reading, machine = run.preparation.reading, run.preparation.machine
    assert (reading.seed, reading.check_counts, machine.devices) == (3, False, 2)


def test_options_are_checked_however_they_are_made_and_hold_built_in_types():
    settings = Settings(draws=np.int64(5), far=np.array([0.1, 0.1]), diagnostics=1)
    assert repr((settings.draws, settings.far, settings.diagnostics)) == "(5, (0.1,), True)"
    with pytest.raises(ValueError, match="draws must be at least 1"):
        replace(settings, draws=0)
