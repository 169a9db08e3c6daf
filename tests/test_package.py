import ast

import pytest
from support import ROOT, run_python

import cove_lightning

PACKAGE = ROOT / "cove_lightning"
BASE = {"core", "hub", "render"}
SCORING = BASE | {"report", "verifier", "evaluation"}
MAY_IMPORT = {
    "core": set(),
    "hub": set(),
    "render": {"core"},
    "report": BASE,
    "verifier": BASE,
    "evaluation": SCORING,
    "metrics": SCORING,
    "callbacks": SCORING | {"metrics"},
    "data": {"core"},
    "encoders": {"core", "hub"},
    "cli": SCORING | {"metrics", "callbacks", "data", "encoders"},
}


@pytest.mark.parametrize("layer", sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py")))
def test_imports_point_one_way(layer):
    nodes = [node for path in (PACKAGE / layer).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {
        name.partition(".")[2].split(".")[0] for name in modules if name.startswith("cove_lightning")
    } <= MAY_IMPORT[layer] | {layer}


def test_every_export_loads_and_no_submodule_shares_its_name():
    assert [getattr(cove_lightning, name).__name__ for name in cove_lightning.__all__] == cove_lightning.__all__
    assert not {path.stem for path in PACKAGE.iterdir()} & set(cove_lightning.__all__)


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("from cove_lightning.cli.main import main; main(['--help']); assert not main(['plan'])", ["torch"]),
        ("from cove_lightning import COVEFAR, COVECallback, Verifier, evaluate", ["datasets", "timm"]),
    ],
)
def test_heavy_libraries_are_not_needed(program, absent):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({absent + ['jsonargparse'] * ('datasets' in absent)}))"
    assert run_python("-c", f"{blocked}; {program}; print('ran')").stdout.endswith("ran\n")
