import os
import socket

import numpy as np
import pytest
import soundfile
from support import write_photos

from cove_lightning import hub_model, load_data, split_by_identity
from cove_lightning.data.choices import Choices
from cove_lightning.data.reading import read_source
from cove_lightning.data.schema import content_hashes


def test_no_folder_name_is_taken_for_a_split_and_no_image_is_lost(tmp_path):
    root = write_photos(tmp_path / "photos", ["test", "dev_patel", "val_kilmer", "a/s1", "a/s2", "b/s1", "007", "7"])
    (root / "7" / "0.png").rename(root / "7" / "test_1.JPG")
    for clutter in (".DS_Store", "7/._1.png", "7/Thumbs.db", "7/1.txt"):
        (root / clutter).write_bytes(b"x")
    with pytest.warns(UserWarning, match="another kind"):
        identities = list(load_data(root)["identity"])
    assert {name: identities.count(name) for name in identities} == {"a": 4} | dict.fromkeys(
        ["test", "dev_patel", "val_kilmer", "b", "007", "7"], 2
    )


def test_with_a_depth_the_outer_folder_is_the_group(tmp_path):
    root = write_photos(tmp_path / "photos", ["a/s1", "a/s2", "b/s1"], each=1)
    data = load_data(root, identity_depth=2)
    assert list(zip(data["identity"], data["group"], strict=True)) == [("a/s1", "a"), ("a/s2", "a"), ("b/s1", "b")]
    with pytest.warns(UserWarning, match="identity_depth=2"):
        assert set(load_data(root)["identity"]) == {"a", "b"}


def test_loose_files_are_mentioned_and_a_loop_of_links_ends(tmp_path):
    root = write_photos(tmp_path / "photos", ["a", "b"])
    (root / "a" / "again").symlink_to(root)
    (root / "b" / "0.png").rename(root / "loose.png")
    with pytest.warns(UserWarning, match="loops of links"), pytest.warns(UserWarning, match=r"1, such as loose\.png"):
        assert list(load_data(root)["sample_id"]) == ["a/0.png", "a/1.png", "b/1.png"]
    with pytest.raises(ValueError, match=r"Found no image.*<identity>/<file>"):
        load_data(root / "b")


def test_folders_of_texts_and_clips(tmp_path):
    for name in ("texts/a", "clips/a"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "texts/a/1.txt").write_text("zèbre\n", encoding="utf-8-sig")
    soundfile.write(tmp_path / "clips/a/1.WAV", np.zeros(800), 8000)
    assert list(load_data("texts")["text"]) == ["zèbre"]
    assert load_data("clips")[0]["audio"]["path"].endswith("1.WAV")


def test_a_name_wins_over_a_folder_and_options_must_apply(tmp_path):
    write_photos(tmp_path / "cub", ["a"])
    assert len(load_data("./cub")) == 2
    with pytest.raises(ValueError, match="not a whole cub archive"):
        load_data("cub", archive="cub")
    with pytest.raises(ValueError, match="`pool` does not apply"):
        load_data("./cub", pool="test")
    with pytest.raises(ValueError, match="not a file, a folder"):
        load_data("absent")


def test_limits_are_seeded_and_nested(tmp_path):
    root = write_photos(tmp_path / "photos", list("abcdef"), each=4)
    few, more, other = (
        set(load_data(root, max_identities=identities, max_per_identity=each, seed=seed)["sample_id"])
        for identities, each, seed in ((2, 2, 0), (4, 3, 0), (4, 3, 1))
    )
    assert (len(few), len(more)) == (4, 12)
    assert few < more != other


def test_split_by_identity_is_disjoint_whole_and_blind_to_row_order(tmp_path):
    data = load_data(write_photos(tmp_path / "photos", [str(each) for each in range(20)]))
    shares = {"train": 0.5, "validation": 0.3, "calibration": 0.2}

    def parts(data, seed=0):
        return [set(part["identity"]) for part in split_by_identity(data, shares, seed=seed).values()]

    assert list(map(len, parts(data))) == [10, 6, 4]
    assert len(set.union(*parts(data))) == 20
    assert parts(data) == parts(data.shuffle(seed=1)) != parts(data, seed=1)
    with pytest.raises(ValueError, match="add up to 1"):
        split_by_identity(data, {"train": 0.5})
    with pytest.raises(ValueError, match="small would get none"):
        split_by_identity(data, {"large": 0.99, "small": 0.01})


@pytest.mark.slow
def test_the_built_in_glyphs_have_no_look_alikes():
    data = load_data("glyphs")
    assert len({image.tobytes() for image in data["image"]}) == len(data) == 4 * len(set(data["identity"])) > 4000
    assert not {"U+0041 A", "U+0391 Α"} & set(data["identity"])  # noqa: RUF001


def test_hubs_lean_towards_one_direction():
    embeddings, identities = hub_model(num_identities=4000, hub_share=0.03)
    lean = np.bincount(identities, embeddings[:, 0]) / 4
    assert np.mean(lean > 0.84) == pytest.approx(0.03, abs=0.01)
    assert np.median(lean) == pytest.approx(0.6 / np.hypot(0.6, 1), abs=0.02)


def test_clutter_gives_the_clean_result_and_is_counted_and_told_of(tmp_path):
    root = write_photos(tmp_path / "photos", ["a", "recycled", "trash"])
    clean = list(load_data(root)["sample_id"])
    systems = ["a/@eaDir/0.png", "#recycle", "#Recycle/a", "$RECYCLE.BIN", "@Recycle", "RECYCLER", "#snapshot/x/a"]
    write_photos(root, [*systems, "a/.@__thumb", ".Trash-1000"])
    for name in ("a/0.CR2", "a/scan", "a/0.txt", "a/Thumbs.db", "a/._0.png", "README.md", os.fsdecode(b"a/\xe9.png")):
        (root / name).write_bytes(b"x")
    os.mkfifo(root / "a/pipe.png")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("photos/a/socket.png")
    with pytest.warns(UserWarning, match="left out") as told:
        found = read_source(root, Choices())
    assert list(found.dataset["sample_id"]) == clean
    assert len(clean) == 6
    assert found.description["left_out"] == {
        "unknown_suffix": 2,
        "other_modality": 1,
        "not_utf8_names": 1,
        "not_files": 2,
        "hidden": 2,
        "system_folders": 7,
        "notes": 1,
        "system_files": 2,
    }
    examples = ["a/0.CR2", "a/0.txt", "a/\\xe9.png", "a/pipe.png", ".Trash-1000", "#Recycle"]
    assert all(f"such as {name}." in str(each.message) for name, each in zip(examples, told, strict=True))


def test_odd_names_are_read(tmp_path):
    root = write_photos(tmp_path / "photos", ["two\nlines", "x" * 255, "a::b [1]*", "café", "cafe\u0301"], each=1)
    data = load_data(root)
    assert [image.size for image in data["image"]] == [(32, 32)] * 5
    assert (len(set(data["identity"])), len(set(data["sample_id"]))) == (4, 5)


def test_what_cannot_be_read_is_named_and_never_waited_for(tmp_path):
    with pytest.raises(ValueError, match=r"caf\\xe9/a/0\.png is not UTF-8"):
        load_data(write_photos(tmp_path / os.fsdecode(b"caf\xe9"), ["a"]))
    (tmp_path / "raw/a").mkdir(parents=True)
    (tmp_path / "raw/a/0.CR2").touch()
    with pytest.raises(ValueError, match=r"Found no .* no known suffix.* a/0\.CR2"):
        load_data("raw")
    for suffix in ("png", "txt"):
        os.mkfifo(f"pipe.{suffix}")
        (tmp_path / "list.csv").write_text(f"path,identity\npipe.{suffix},a\n{'x' * 300}.{suffix},a\n\0.{suffix},a\n")
        assert list(content_hashes(load_data("list.csv"))) == [None] * 3


@pytest.mark.parametrize("option", [{"encoding": "cp1252"}, {"identity_column": "sku"}, {"check_counts": False}])
def test_an_option_without_effect_says_so(tmp_path, option):
    with pytest.warns(UserWarning, match=f"`{next(iter(option))}.*` has no effect"):
        assert len(load_data(write_photos(tmp_path / "photos", ["a"]), **option)) == 2
