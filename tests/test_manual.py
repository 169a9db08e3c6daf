"""Runs each page's Python and commands in order. A stand-in Hub serves small models under the names that they use."""

import itertools
import re
import shlex
import string
import warnings

import msgspec
import pytest
import small_models
import torch
from mirrors import serve
from record_release import PAGES, examples, read_json, releases
from support import ROOT, write_photos

from cove_lightning import Comparison
from cove_lightning.cli.match_files import KeptRows
from cove_lightning.cli.parser import command_parsers
from cove_lightning.deploy.gallery.stored import GalleryManifest
from cove_lightning.deploy.matching.commitment import Commitment
from cove_lightning.deploy.verifier.promise import VerifierManifest

# These need several devices or the real benchmarks, so they are only parsed.
TOO_LARGE = {"--devices", "--config"}


@pytest.fixture
def users_files(tmp_path, hub):
    savers = {
        "timm/resnet18.a1_in1k": lambda folder: small_models.save_timm(folder, "test_resnet"),
        "facebook/dinov2-small": small_models.save_vit,
        "sentence-transformers/all-MiniLM-L6-v2": small_models.save_bert,
    }
    for name, save in savers.items():
        save(tmp_path / "models" / name)
        hub.add(name, {path.name: path.read_bytes() for path in (tmp_path / "models" / name).iterdir()})
    write_photos(tmp_path / "photos", ["mug", *map(str, range(39))])
    for seed, (split, count) in enumerate({"train": 16, "val": 88, "fresh": 44}.items(), 1):
        write_photos(tmp_path / "data" / split, [f"{split} {number}" for number in range(count)], seed=seed)
    for name, photo in zip("ab", (tmp_path / "data/val/val 0").iterdir(), strict=True):
        (tmp_path / f"{name}.png").symlink_to(photo)
    words = [first + second for first in "ab" for second in string.ascii_lowercase]
    (tmp_path / "questions.csv").write_text(
        "text,identity\n" + "".join(f"{each} x,{each}\n{each} y,{each}\n" for each in words)
    )
    (tmp_path / "labelled.csv").write_text("first,second,same\n" + "".join(f"{each} x,{each} y,1\n" for each in words))
    (tmp_path / "pairs.csv").write_text("probe,reference\nlost card,card lost\n")
    products = [" ".join(each) for each in itertools.product("abcdefg", repeat=3)][:300]
    for shop, ending in (("Abt", "x"), ("Buy", "y")):
        rows = (f"{shop}{row},{each} {ending}\n" for row, each in enumerate(products))
        (tmp_path / f"{shop}.csv").write_text("id,name\n" + "".join(rows))
    for name, step in (("abt_buy_perfectMapping", 1), ("known", 2)):
        (tmp_path / f"{name}.csv").write_text("a,b\n" + "".join(f"Abt{row},Buy{row}\n" for row in range(0, 300, step)))
    (tmp_path / "configs").symlink_to(ROOT / "configs")


def pages_to_run():
    """Today's pages, and those of the latest release whose examples have changed since."""
    today = {page.name: examples(page) for page in PAGES}
    latest = releases()[-1]
    pages = [
        pytest.param(name, blocks, id=name, marks=() if name == "README.md" else pytest.mark.long)
        for name, blocks in today.items()
        if blocks
    ]
    for name, blocks in read_json(latest / "examples.json").items():
        if blocks != today.get(name):
            pages.append(pytest.param(name, blocks, id=f"{latest.name}/{name}", marks=pytest.mark.long))
    return pages


@pytest.mark.parametrize(("page", "blocks"), pages_to_run())
@pytest.mark.filterwarnings("ignore:The matches in .* may not be distinct", "ignore:This threshold depends on")
@pytest.mark.slow
def test_the_examples_run(page, blocks, users_files, hub, capsys):
    from cove_lightning.cli.main import main

    if page == "benchmarks.md":
        labels = [row % 100 + 100 * (row >= 5864) for row in range(11_788)]
        serve(hub, "cub", train={"label": labels[:5994]}, test={"label": labels[5994:]})
    names = {}
    for language, text in blocks:
        if language == "python":
            with torch.random.fork_rng(), warnings.catch_warnings():
                exec(compile(text, page, "exec"), names)
        for _, command, *arguments in (
            shlex.split(line, comments=True) for line in text.splitlines() if line.startswith("cove ")
        ):
            if TOO_LARGE & set(arguments):
                assert command_parsers()[command].parse_args(arguments)
            else:
                assert main([command, *arguments]) in ((0, 1) if command == "verify" else (0,)), capsys.readouterr().err


def keys_in(schema):
    return {key for each in schema["$defs"].values() for key in each.get("properties", ())}


@pytest.mark.parametrize("stored", [Comparison, VerifierManifest, GalleryManifest, Commitment, KeptRows])
def test_every_stored_key_is_documented(stored):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/formats.md").read_text()))
    keys = keys_in(msgspec.json.schema(stored))
    assert "format_version" in keys
    assert keys - documented == set()
