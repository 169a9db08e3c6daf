"""The shape of the package: what imports what, and what is decided where."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from support import ROOT, run_python

import cove_lightning
from cove_lightning.core.rules import RULES

PACKAGE = ROOT / "cove_lightning"
BASE = {"core", "storage", "overlap", "hub", "report"}
MAY_IMPORT = {
    "core": set(),
    "storage": {"core"},
    "overlap": {"core", "storage"},
    "hub": {"core", "overlap"},
    "report": BASE,
    "encoders": {"core", "storage", "overlap", "hub"},
    "data": {"core", "storage", "hub", "encoders"},
    "deploy": BASE | {"encoders"},
    "evaluation": BASE | {"deploy"},
    "metrics": BASE | {"evaluation"},
    "callbacks": BASE | {"encoders", "data", "evaluation", "metrics"},
    "cli": BASE | {"encoders", "data", "deploy", "evaluation", "publishing"},
}
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
HUB_MODEL_AND_DATA_LIBRARIES = ["huggingface_hub", "httpx2", "transformers", "timm", "datasets", "pyarrow"]


def imported(source, package):
    """The full name of everything that some source imports from this project, relatively too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return {name.partition(".")[2] for name in names if name.split(".")[0] == "cove_lightning"}


def imported_by(path):
    return imported(path.read_text(), ".".join(path.parent.relative_to(ROOT).parts))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("from ...cli import main", "cli.main"),
        ("from ... import cli", "cli"),
        ("from cove_lightning import Verifier", "Verifier"),
        ("def f():\n    import cove_lightning.cli.main as other", "cli.main"),
    ],
)
def test_every_way_to_import_is_seen(line, name):
    assert imported(line, "cove_lightning.core.rules") == {name}


@pytest.mark.parametrize("layer", sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py")))
def test_imports_point_one_way(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        assert {name.split(".")[0] for name in imported_by(path)} <= MAY_IMPORT[layer] | {layer}, path


def test_no_modules_or_packages_import_each_other_in_a_circle():
    """Where two names part, the module or package on one side depends on that on the other."""
    needs = defaultdict(set)
    for module, path in MODULES.items():
        for name in imported_by(path):
            ours, theirs = module.split("."), name.split(".")
            depth = next((place for place, part in enumerate(ours) if theirs[place : place + 1] != [part]), 0)
            needs[tuple(ours[: depth + 1])].add(tuple(theirs[: depth + 1]))
    assert ("core", "rules") in TopologicalSorter(needs).static_order()


def private_names_touched(source):
    """The private names that some source imports, or reads from anything but itself, by dot or by `getattr`."""
    names = [name for each in imported(source, "cove_lightning.cli") for name in each.split(".")]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()", "object"):
            names.append(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr"):
            names.append(str(getattr(node.args[1], "value", "")))
    return {name for name in names if name.startswith("_") and name not in ("__name__", "__init__", "__doc__")}


@pytest.mark.parametrize(
    "line", ["gallery._contents", "Gallery.__new__(Gallery)", "getattr(it, '_cells')", "from ..core.rows import _x"]
)
def test_every_way_to_touch_a_private_name_is_seen(line):
    assert private_names_touched(line)


def test_the_commands_touch_no_private_name():
    assert {name for path in PACKAGE.glob("cli/*.py") for name in private_names_touched(path.read_text())} == set()


def test_the_verifier_and_the_gallery_take_only_the_light_parts_of_a_report():
    light = tuple(f"report.render.{name}" for name in ("elements", "guarantee", "pages"))
    paths = list(PACKAGE.glob("deploy/**/*.py"))
    paths += [
        PACKAGE / f"{name.replace('.', '/')}.py" for name in (*light, "report.__init__", "report.render.__init__")
    ]
    taken = {name for path in paths for name in imported_by(path) if name.startswith("report")}
    assert taken
    assert not [name for name in taken if not name.startswith(light)]


@pytest.mark.parametrize("reader", ["measurements", "summary", "remarks"])
def test_what_reads_measurements_cannot_start_a_scan(reader):
    scanning = ("evaluation.engine", "evaluation.measuring", "core.scoring.pairs", "core.scoring.calibration_set")
    assert not [name for name in imported_by(PACKAGE / "evaluation" / f"{reader}.py") if name.startswith(scanning)]


def test_the_evaluation_imports_nothing_that_draws_a_page():
    names = {name for path in PACKAGE.glob("evaluation/**/*.py") for name in imported_by(path)}
    assert "report.report.Report" in names
    assert not [name for name in names if name.startswith("report.render")]


def recognises_a_rule(source):
    """Whether some source compares with a rule's name, spelled out or read from its class."""
    classes = {rule.__name__ for rule in RULES.values()}
    tests = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare | ast.MatchValue))
    return any(
        (isinstance(each, ast.Constant) and each.value in RULES)
        or (
            isinstance(each, ast.Attribute)
            and each.attr == "name"
            and ast.unparse(each.value).split(".")[-1] in classes
        )
        for node in tests
        for each in ast.walk(node)
    )


@pytest.mark.parametrize("line", ["x == 'cove'", "x == Cove.name", "x in (rules.Capped.name,)"])
def test_every_way_to_recognise_a_rule_is_seen(line):
    assert recognises_a_rule(line)


def test_only_the_rules_know_their_names():
    others = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("core/rules/*.py"))
    assert not [path for path in others if recognises_a_rule(path.read_text())]


def test_every_export_loads_and_no_submodule_shares_its_name():
    assert [getattr(cove_lightning, name).__name__ for name in cove_lightning.__all__] == cove_lightning.__all__
    assert not {path.stem for path in PACKAGE.iterdir()} & set(cove_lightning.__all__)


def test_help_and_plan_need_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None; from cove_lightning.cli.main import main; "
        "main(['--help']); assert 'numpy' not in sys.modules; sys.exit(main(['plan']))"
    )
    assert "1,413" in run_python("-c", program).stdout


USING_THEM = """
import sys

def loaded():
    return {name for name in sys.modules if name.split(".")[0] in sys.argv[1:]}

from cove_lightning import Gallery, Report, Verifier, evaluate, hub_model
data = hub_model(num_identities=40)
Report.load(evaluate(*data, draws=2).save("report"))
Verifier.from_pretrained(Verifier.from_samples(*data).save_pretrained("verifier"))
Gallery.from_pretrained(Gallery(*data).save_pretrained("gallery"))
print(sorted(loaded()))

# torchmetrics itself imports transformers wherever that is installed.
import lightning.pytorch, pytorch_lightning, torchmetrics
theirs = loaded()
from cove_lightning import COVEFAR, COVECallback
metric = COVEFAR(far=0.1)
metric.update(*data)
metric.compute()
COVECallback(push_to_hub="me/model")
print(sorted(loaded() - theirs))
"""


@pytest.mark.slow
def test_scoring_loads_no_hub_model_or_data_library():
    assert run_python("-c", USING_THEM, *HUB_MODEL_AND_DATA_LIBRARIES).stdout == "[]\n[]\n"
