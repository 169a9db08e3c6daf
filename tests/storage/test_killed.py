"""A save that is killed or fails leaves the old result or the new one. COVE_KILLS=50 is the full trial."""

import functools
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import small_models
from support import noisy

from cove_lightning import Verifier, load_encoder
from cove_lightning.cli.main import main
from cove_lightning.report.render import plots
from cove_lightning.report.report import parse_report
from cove_lightning.storage import files, folders, switch

KILLS = int(os.environ.get("COVE_KILLS", 6))
EVENTS = {"open", "os.rename", "os.symlink", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.chmod"}
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks, to spare the imports.")]


def seen(folder="out"):
    """What a person finds on opening every file."""
    paths = (path for path in Path(folder).rglob("*") if switch.WORK not in path.parts and path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def in_child(save, event=None, seconds=None, strike=lambda: os.kill(os.getpid(), signal.SIGKILL)):
    """Save in a fork that is struck at an event of the save, or some time after its first. Return its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    times, code = [], 9

    def count(name, arguments):
        if name in EVENTS and (times or switch.WORK in str(arguments[0])):
            times.append(time.monotonic())
            if len(times) == 1 and seconds:
                threading.Timer(seconds, strike).start()
            if len(times) == event:
                strike()

    try:
        sys.addaudithook(count)
        code = save() or 0
        if event is None and seconds is None:
            Path("extent.json").write_text(json.dumps([len(times), times[-1] - times[0]]))
    finally:
        os._exit(code)


def command(*versions):
    return [functools.partial(main, each.split()) for each in versions]


def saves_of(kind, tmp_path):
    if kind == "evaluate":
        shared = "evaluate --data e.npz --far 0.05 --draws 2 --output out --num-calibration"
        return command(f"{shared} 10 12", f"{shared} 12 14 --seed 1")
    if kind == "compare":
        shared = "compare --data e.npz --far 0.05 --draws 2 --output out --score cosine"
        return command(f"{shared} csls", f"{shared} snorm --seed 1")
    if kind == "calibrate":
        return command(*(f"calibrate --data e.npz --hold-back 0.3 --output out --seed {seed}" for seed in (0, 1)))
    if kind == "verifier":
        return [lambda seed=seed: Verifier(noisy(seed=seed)[0]).save_pretrained("out") and 0 for seed in (0, 1)]
    small_models.save_bert(tmp_path / "text")
    small_models.save_vit(tmp_path / "image")

    def fill(encoder):
        with folders.filling("out", "cove_encoder.json") as draft:
            encoder.save_pretrained(draft)

    return [functools.partial(fill, load_encoder(name)) for name in ("text", "image")]


@pytest.mark.parametrize("kind", ["evaluate", "compare", "calibrate", "verifier", "encoder"])
@pytest.mark.long
def test_a_kill_leaves_the_old_result_or_the_new_one(kind, tmp_path, monkeypatch):
    draw = functools.cache(lambda text, pictures=plots.pictures: pictures(parse_report(text, "it")))
    monkeypatch.setattr(plots, "pictures", lambda report: draw(files.to_json(report)))  # the forks need not draw again
    np.savez("e.npz", **dict(zip(("embeddings", "identities"), noisy(60), strict=True)))
    save_old, save_new = saves_of(kind, tmp_path)
    states = []
    for save in (save_new, save_old):
        shutil.rmtree("out", ignore_errors=True)
        Path("out").mkdir()
        Path("out/notes.txt").write_text("mine")
        assert not save()
        states.append(seen())
    new, old = states
    Path("out").rename("old")

    def reset():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")

    reset()
    assert (in_child(save_new), seen() == new != old) == (0, True)
    (events, seconds), chance, outcomes = json.loads(Path("extent.json").read_text()), random.Random(0), Counter()
    moments = [{"event": 1 + int((index + chance.random()) * events / KILLS)} for index in range(KILLS)]
    for index, moment in enumerate([*moments, *({"seconds": chance.uniform(0, seconds)} for _ in range(KILLS // 3))]):
        reset()
        killed = in_child(save_new, **moment) == -signal.SIGKILL
        assert killed or "seconds" in moment
        assert seen() in (old, new), moment
        outcomes[next(iter(moment)), "killed" if killed else "finished", "old" if seen() == old else "new"] += 1
        if index % 3 == 0:
            assert (in_child(save_old), seen() == old, Path("out", switch.WORK).exists()) == (0, True, False)
    assert outcomes["event", "killed", "old"]
    assert outcomes["event", "killed", "new"]
    print(f"Outcomes of {kind}, among {events} events: {dict(outcomes)}")


def disk_full():
    raise OSError("disk full")


@pytest.mark.parametrize("fault", [{}, {"strike": disk_full}], ids=["killed", "failing"])
def test_every_step_of_a_switch_leaves_one_result(fault):
    old, new = {"a": b"1", "gone/b": b"2"}, {"a": b"3", "deep/er/c": b"4"}

    def save(contents):
        folders.save("out", contents, lambda _: [*old, *new])

    save(old)
    in_child(lambda: save(new))
    for event in range(1, json.loads(Path("extent.json").read_text())[0] + 1, 1 if KILLS >= 50 else 3):
        save(old)
        assert (seen(), [path for path in Path("out").rglob("*") if path.is_symlink()]) == (old, [])
        code = in_child(lambda: save(new), event, **fault)
        assert seen() in ((old, new) if code else (new,)), event
