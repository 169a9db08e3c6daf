"""The shape of the package: what imports what, and what is decided where."""

import ast
from importlib.util import resolve_name

import pytest
from support import ROOT, run_python

import cove_lightning
from cove_lightning.core.rules import RULES

PACKAGE = ROOT / "cove_lightning"
BASE = {"core", "storage", "hub", "report"}
SCORING = BASE | {"verifier", "gallery", "evaluation"}
MAY_IMPORT = {
    "core": set(),
    "storage": {"core"},
    "hub": {"core"},
    "report": BASE,
    "verifier": BASE | {"encoders"},
    "gallery": BASE | {"verifier"},
    "evaluation": SCORING,
    "metrics": SCORING,
    "callbacks": SCORING | {"metrics"},
    "data": {"core"},
    "encoders": {"core", "storage", "hub"},
    "workflows": SCORING | {"metrics", "data", "encoders"},
    "cli": BASE | {"verifier", "gallery", "evaluation", "workflows"},
}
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


def test_the_verifier_and_the_gallery_take_only_the_light_parts_of_a_report():
    light = tuple(f"report.render.{name}" for name in ("elements", "guarantee", "pages"))
    paths = [*PACKAGE.glob("verifier/*.py"), *PACKAGE.glob("gallery/*.py")]
    paths += [
        PACKAGE / f"{name.replace('.', '/')}.py" for name in (*light, "report.__init__", "report.render.__init__")
    ]
    taken = {name for path in paths for name in imported_by(path) if name.startswith("report")}
    assert taken
    assert not [name for name in taken if not name.startswith(light)]


@pytest.mark.parametrize("reader", ["measurements", "summary", "remarks", "reach"])
def test_what_reads_measurements_cannot_start_a_scan(reader):
    scanning = ("evaluation.engine", "evaluation.measuring", "core.pairs", "core.calibration", "core.shift")
    assert not [name for name in imported_by(PACKAGE / "evaluation" / f"{reader}.py") if name.startswith(scanning)]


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
    # The table of all runs has a column for each of three rules, and looks their rows up by name.
    allowed = "all(rule != Cove.name for rule, _ in by_rule)"
    assert not [path for path in others if recognises_a_rule(path.read_text().replace(allowed, "True"))]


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


def test_scoring_loads_no_hub_model_or_data_library():
    assert run_python("-c", USING_THEM, *HUB_MODEL_AND_DATA_LIBRARIES).stdout == "[]\n[]\n"
