"""A program written against a release keeps working. Later code may add to what record_release.py recorded."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import record_release as recording
from record_release import read_json, read_rows

import cove_lightning
from cove_lightning.cli.parser import command_parsers

pytestmark = pytest.mark.parametrize("release", recording.releases(), ids=lambda path: path.name)

POSITIONAL = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")
VALUE_COUNTS = {"?": (0, 1), "*": (0, math.inf), "+": (1, math.inf)}


def recorded(release, part):
    return read_json(release / "interface.json")[part]


def signature_breaks(label, then, function):
    now = recording.signature(function)
    before, after = ([name for name, each in side.items() if each["kind"] in POSITIONAL] for side in (then, now))
    if after[: len(before)] != before:
        yield f"{label} took {before} by position, and takes {after}"
    for name, old in then.items():
        new = now.get(name)
        if old["kind"] in VARIADIC:
            # The options behind `**` may be spelled out instead, and have tests of their own.
            continue
        if new is None or new["kind"] not in (old["kind"], "positional_or_keyword"):
            yield f"{label} lost {name} as {old['kind']}"
        elif "default" in old and new.get("default", "no default") != old["default"]:
            yield f"{label} had {name}={old['default']!r}, and has {new.get('default', 'no default')!r}"
    for name, new in now.items():
        if name not in then and "default" not in new and new["kind"] not in VARIADIC:
            yield f"{label} requires {name}"


def flag_breaks(old, new):
    (least, most), (new_least, new_most) = (
        VALUE_COUNTS.get(each["values"], (each["values"],) * 2) for each in (old, new)
    )
    defaults = [old["default"], [old["default"]]] if most == 1 < new_most else [old["default"]]
    kept = {
        "names": set(old["names"]) <= set(new["names"]),
        "values": new_least <= least and most <= new_most and (most == 0) == (new_most == 0),
        "default": old["required"] or new["default"] in defaults,
        "choices": new["choices"] is None or (old["choices"] and set(old["choices"]) <= set(new["choices"])),
        "required": old["required"] or not new["required"],
    }
    return [f"{part} went from {old[part]!r} to {new[part]!r}" for part in kept if not kept[part]]


def test_functions_and_constructors_take_the_same_calls(release):
    names = recorded(release, "names")
    assert set(names) <= set(cove_lightning.__all__)
    assert not [
        found for name, then in names.items() for found in signature_breaks(name, then, getattr(cove_lightning, name))
    ]


@pytest.mark.slow
def test_objects_keep_their_attributes_and_methods(release, hub):
    objects, breaks = recording.public_objects(read_rows(release)), []
    for label, then in recorded(release, "objects").items():
        for name in (*then["attributes"], *then["methods"]):
            if not hasattr(objects[label], name):
                breaks.append(f"{label} lost {name}")
            elif name in then["methods"]:
                breaks += signature_breaks(f"{label}.{name}", then["methods"][name], getattr(objects[label], name))
            elif callable(getattr(objects[label], name)):
                breaks.append(f"{label}.{name} became a method")
    assert not breaks


def test_commands_keep_their_flags(release):
    parsers, breaks = command_parsers(), []
    for command, then in recorded(release, "commands").items():
        now = recording.flags(parsers[command])
        before, after = ([key for key, each in side.items() if not each["names"]] for side in (then, now))
        if after[: len(before)] != before:
            breaks.append(f"{command} took {before} by position, and takes {after}")
        for key, old in then.items():
            found = flag_breaks(old, now[key]) if key in now else ["it is gone"]
            breaks += [f"{command}, {key}: {each}" for each in found]
        breaks += [f"{command} requires {key}" for key, new in now.items() if new["required"] and key not in then]
    assert not breaks


def test_load_data_keeps_its_options_and_their_defaults(release):
    defaults = recorded(release, "keyword_options")["load_data"]
    lines = [f"item{index // 2},café {index}" for index in range(40)]
    Path("texts.csv").write_text("\n".join(["identity,text", *lines]), encoding="utf-8-sig")
    # The seed shows only under a limit.
    for limits, count in (({}, 40), ({"max_identities": 5, "max_per_identity": 1}, 5)):
        spelled_out = cove_lightning.load_data("texts.csv", **defaults | limits)
        assert len(spelled_out) == count
        assert spelled_out[:] == cove_lightning.load_data("texts.csv", **limits)[:]


def test_the_metric_takes_the_options_of_torchmetrics(release):
    assert not cove_lightning.COVEFAR(sync_on_compute=False).sync_on_compute


@pytest.mark.parametrize("function", ["sweep", "compare"])
@pytest.mark.slow
def test_sweep_and_compare_pass_on_the_options_of_evaluate(release, function):
    def run(embeddings, identities, num_calibration, **options):
        if function == "sweep":
            return cove_lightning.sweep(embeddings, identities, num_calibration=[num_calibration], **options)[0]
        if pool := options.get("calibration"):
            options["calibration"] = (dict.fromkeys("ab", pool[0]), *pool[1:])
        contenders = dict.fromkeys("ab", embeddings)
        return cove_lightning.compare(contenders, identities, num_calibration=num_calibration, **options).reports["a"]

    first, second = recording.halves(read_rows(release))
    least = {"embeddings": second["embeddings"], "identities": second["identities"], "num_calibration": 30}
    defaults = recorded(release, "keyword_options")[function]
    # Without sample ids, a comparison draws by ids of its own making.
    least |= {"sample_ids": second["sample_ids"]}
    expected = cove_lightning.evaluate(**least)
    if function == "compare":  # it makes no separate run for advice on scores
        expected = replace(expected, score_trial=None)
    assert run(**least) == run(**defaults | least) == expected

    changed = second | recording.SMALL | {"split": "fixed", "calibration": recording.as_pool(first), "seed": 1}
    changed |= {"score": "snorm", "cohort": 0.25, "cohort_top_k": 12, "rules": "all", "diagnostics": True}
    for promise in ({"confidence": 0.8}, {"probe_in_calibration": True}):
        assert run(**changed, **promise) == cove_lightning.evaluate(**changed, **promise)


@pytest.mark.slow
def test_the_callback_keeps_its_keys(release):
    rows = read_rows(release)
    for layout, then in recorded(release, "callback").items():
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
