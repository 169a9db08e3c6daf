"""Saves beside the user's own files, and beside each other."""

import errno
import os
import shutil
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import fsspec
import numpy as np
import pytest
from support import ROOT, noisy

from cove_lightning import Report, Verifier
from cove_lightning.report.render import plots
from cove_lightning.storage import files, folders, locks, switch
from cove_lightning.storage.reports import PLOTS, listed, with_list

RELEASE = ROOT / "tests/stored/releases/0.1.0"
QUICK = "--data", "e.npz", "--far", 0.05, "--draws", 2, "--output", "out"


@pytest.fixture(autouse=True)
def embeddings(isolated):
    np.savez("e.npz", **dict(zip(("embeddings", "identities"), noisy(60), strict=True)))


def listing(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("calibrate", "identities.csv"),
        ("calibrate", "verifier.json"),
        ("evaluate", "report.md"),
        ("evaluate", "report.json"),
        ("evaluate", "tar.png"),
        ("evaluate --num-calibration 10 12", "summary.md"),
        ("evaluate --num-calibration 10 12", "m12/far.png"),
        ("compare --score cosine csls", "comparison.csv"),
        ("compare --score cosine csls", "2-csls/report.html"),
    ],
)
def test_a_users_file_is_refused_before_any_work(cove, arguments, name):
    Path("e.npz").write_text("Reading this would give another error.")
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert f"holds a {name} that" in cove(*arguments.split(), "--data", "e.npz", "--output", "out", code=2).err
    assert Path("out", name).read_text() == "mine"


@pytest.mark.slow
def test_a_page_or_plot_that_the_user_changed_is_kept():
    report = Report.load(RELEASE)
    report.save("out")
    for name in ("report.md", "tar.png", "report.html", "report.json"):
        ours = Path("out", name).read_bytes()
        Path("out", name).write_bytes(ours + b"My notes")
        with pytest.raises(FileExistsError, match=name):
            report.save("out")
        assert Path("out", name).read_bytes() == ours + b"My notes"
        Path("out", name).write_bytes(ours)


@pytest.fixture
def quick_plots(monkeypatch):
    monkeypatch.setattr(plots, "pictures", lambda report: defaultdict(bytes, dict.fromkeys(PLOTS, b"a plot")))
    monkeypatch.setattr(plots, "contenders", lambda reports: b"a plot")


def everything(folder="out"):
    return {name: Path(folder, name).read_bytes() for name in switch.names_in(Path(folder))}


SEVERAL = [("evaluate", "--num-calibration", 10, 12), ("compare", "--score", "cosine", "csls")]


@pytest.mark.parametrize("command", SEVERAL)
def test_a_result_is_saved_again_after_files_were_moved_away(cove, quick_plots, command):
    cove(*command, *QUICK)
    whole = everything()
    for suffix in (".html", ".json", ".md"):
        for path in list(Path("out").rglob(f"*{suffix}")):
            path.unlink()
        cove(*command, *QUICK)
        assert everything() == whole


@pytest.mark.parametrize("command", SEVERAL)
def test_a_folder_without_lists_is_saved_in_and_nothing_of_it_is_lost(cove, quick_plots, command):
    cove(*command, *QUICK)
    whole = everything()
    for path in list(Path("out").rglob(".*.files")):
        path.unlink()
    next(Path("out").glob("*.md")).write_text("My notes")
    before = everything()
    cove(*command, *QUICK, warns="They are kept in replaced-")
    (copy,) = Path("out").glob("replaced-*.zip")
    with zipfile.ZipFile(copy) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == before
    cove(*command, *QUICK)
    assert everything() == whole | {copy.name: copy.read_bytes()}


def test_a_list_claims_nothing_outside_its_folder_nor_a_result_that_was_saved_by_itself():
    def save(folder, listing, own, inner=None):
        folders.save(folder, with_list(listing, own, inner), lambda place: listed(place, listing))

    inner = with_list(".in.files", {"same": b"1", "other": b"2"})
    save("out", ".out.files", {"a": b"1"}, {f"in/{name}": content for name, content in inner.items()})
    save("out/in", ".in.files", {"same": b"1", "other": b"3"})
    assert listed(Path("out"), ".out.files") == [".out.files", "a"]
    Path("out/in/.in.files").write_bytes(with_list("list", {"../a": b"1"})["list"])
    assert listed(Path("out/in"), ".in.files") == [".in.files"]


@pytest.mark.parametrize("name", ["run[1]", "lr=*", "why?"])
def test_a_url_is_no_pattern_and_loses_only_the_earlier_files(tmp_path, quick_plots, monkeypatch, name):
    report = Report.load(RELEASE)
    system = fsspec.filesystem("memory")
    url = f"memory://{tmp_path.name}/{name}"
    system.pipe_file(f"{url}/report.json", (RELEASE / "report.json").read_bytes())
    with pytest.warns(UserWarning, match="kept in replaced-"):
        report.save(url)
    monkeypatch.setattr(plots, "pictures", lambda _: defaultdict(bytes))
    assert Report.load(report.save(url)) == report
    suffixes = sorted(Path(path).suffix for path in system.ls(url, detail=False))
    assert suffixes == [".files", ".html", ".json", ".md", ".zip"]


@pytest.mark.parametrize("held_open", [None, "a", "in/c", "z.json", ".r.files"])
def test_where_a_link_to_a_folder_cannot_be_replaced_a_save_is_whole_or_undone(monkeypatch, held_open):
    old = with_list(".r.files", {"a": b"1", "gone/b": b"2", "z.json": b"3"})
    new = with_list(".r.files", {"a": b"4", "in/c": b"5", "z.json": b"6"})
    plain_replace = os.replace

    def replace(source, target):
        is_held = held_open and Path(source).as_posix().endswith(f"/new/{held_open}")
        if is_held or (Path(target).is_symlink() and Path(source).is_dir()):
            raise PermissionError(errno.EACCES, "Access is denied")
        plain_replace(source, target)

    folders.save("out", old, lambda _: ())
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(PermissionError) if held_open else nullcontext():
        folders.save("out", new, lambda _: old)
    assert everything() == (old if held_open else new)
    assert not any(path.is_symlink() for path in Path("out").rglob("*"))


def test_roles_stay_only_with_their_units_and_a_users_table_always():
    shutil.copytree(RELEASE / "text/verifier", "out")
    Verifier.from_pretrained("out").save_pretrained("out")
    assert (listing()[0], len(listing())) == ("identities.csv", 3)
    Verifier(noisy()[0]).save_pretrained("out")
    assert len(listing()) == 2
    Path("out/identities.csv").write_text("text,identity\n")
    Verifier(noisy(seed=1)[0]).save_pretrained("out")
    assert Path("out/identities.csv").read_text() == "text,identity\n"


@pytest.mark.slow
def test_what_an_earlier_result_alone_had_goes_away(cove):
    Path("runs.yaml").write_text("runs:\n- {name: _a|b}\n- {name: unreachable, far: 1e-9}\n")
    cove("evaluate", *QUICK, "--config", "runs.yaml")
    assert listing() == [".summary.files", "_a-b", "summary.md", "unreachable"]
    shutil.copytree("out/_a-b", "out/kept")
    Path("out/_a-b/notes.txt").write_text("mine")
    cove("evaluate", *QUICK)
    assert (listing()[1:4], len(listing()), listing("out/_a-b")) == (["_a-b", "far.png", "kept"], 11, ["notes.txt"])
    assert len(listing("out/kept")) == 9


def test_a_folder_may_be_the_working_directory_behind_a_link(monkeypatch):
    Path("real").mkdir()
    Path("link").symlink_to("real")
    Verifier(noisy()[0][:10]).save_pretrained("link")
    Path("real/verifier.json").chmod(0o600)
    monkeypatch.chdir("link")
    Verifier(noisy()[0][:20]).save_pretrained(".")
    assert Verifier.from_pretrained(".").num_calibration == 20
    assert (Path("../link").is_symlink(), Path("verifier.json").stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize("missing", ["symlink_to", "hardlink_to"])
def test_a_file_system_without_links_is_saved_in_too(monkeypatch, missing):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(Path, missing, refuse)
    for size in (10, 20):
        Verifier(noisy()[0][:size]).save_pretrained("out")
    assert (Verifier.from_pretrained("out").num_calibration, len(listing())) == (20, 2)


def test_a_library_fills_a_folder_in_the_place_of_its_earlier_files():
    def fill(*names, **options):
        with folders.filling("out", "marker.json", **options) as draft:
            for name in ("marker.json", *names):
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_text("saved")

    files.write_files("out", {"config.json": b"mine", "old.bin": b"weights", "README.md": b"mine"})
    with pytest.raises(FileExistsError, match=r"config\.json"):
        fill("config.json")
    Path("out/marker.json").write_text("saved with no list")
    fill("config.json", "pooling/config.json", unlisted=["*.bin"])
    assert listing() == [".marker.files", "README.md", "config.json", "marker.json", "pooling"]
    with pytest.raises(FileExistsError, match="README"):
        fill("README.md")
    fill()
    assert listing() == [".marker.files", "README.md", "marker.json"]


def test_loads_and_saves_of_several_threads_see_whole_verifiers():
    verifiers = [Verifier(noisy()[0][:size]) for size in (10, 20, 30)]

    def save_and_load(verifier):
        return {Verifier.from_pretrained(verifier.save_pretrained("out")).num_calibration for _ in range(15)}

    with ThreadPoolExecutor(3) as pool:
        assert set().union(*pool.map(save_and_load, verifiers)) <= {10, 20, 30}
    assert len(listing()) == 2


def test_changes_under_the_lock_lose_nothing_among_threads_and_processes():
    embeddings = noisy()[0]
    Verifier(embeddings[:2]).save_pretrained("out")

    def grow(_):
        with locks.locked("out"):
            Verifier(embeddings[: Verifier.from_pretrained("out").num_calibration + 1]).save_pretrained("out")

    child = os.fork()
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(grow, range(10)))
    finally:
        if not child:
            os._exit(0)
    os.waitpid(child, 0)
    assert Verifier.from_pretrained("out").num_calibration == 22


def test_one_file_is_written_through_links_pipes_and_descriptors(capfd):
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    files.write_file(Path("link"), b"new")
    assert (Path("link").is_symlink(), Path("real").read_bytes()) == (True, b"new")
    assert Path("real").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_file(Path("pipe"), b"piped")
        assert reader.read() == b"piped"
    with Path("real").open("ab") as appending:
        files.write_file(Path(f"/dev/fd/{appending.fileno()}"), b" more")
    assert Path("real").read_bytes() == b"new more"
    files.require_file(Path("/dev/stdout"))
    files.write_file(Path("/dev/stdout"), b"shown")
    assert capfd.readouterr().out == "shown"
