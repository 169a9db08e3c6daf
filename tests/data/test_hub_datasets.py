"""Hub data sets that are tables, folders or arrays of sound, and why one cannot be fetched."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from mirrors import parquet, photo

from cove_lightning import Encoder, IdentityDataModule, load_data, load_embeddings
from cove_lightning.data.choices import Choices
from cove_lightning.data.hub_files import read_files

LABELS = ["007", "7", "1.10", "1.1", "NA", "2020-01-01"]
RECORDS = [{"text": f'"{row} inch', "identity": label} for row, label in enumerate(LABELS)]
CSV = ("text,identity\n" + "".join(f"{row} inch,{label}\n" for row, label in enumerate(LABELS))).encode()


def zipped(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


TABLES = {
    "test.csv": CSV,
    "test.csv.gz": gzip.compress(CSV),
    "test.tsv": "\n".join(["text\tidentity", *("\t".join(each.values()) for each in RECORDS)]).encode(),
    "test.jsonl": "\n".join(map(json.dumps, RECORDS)).replace('"7"', "7").encode(),
    "test.json": json.dumps(RECORDS, indent=1).encode(),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_on_the_hub_has_the_labels_that_it_has_on_disk(hub, name):
    hub.add("me/rows", {name: TABLES[name]})
    assert load_data("me/rows")[:]["identity"] == LABELS


def test_a_zipped_table_is_read_too():
    Path("test.zip").write_bytes(zipped({"inner/rows.csv": CSV, "LICENSE": b"Free"}))
    assert read_files("it", Path(), ["test.zip"], Choices())[:]["identity"] == LABELS


def test_tables_and_folders_are_read_offline(hub, go_offline):
    hub.add("me/rows", {"test.csv": CSV})
    hub.add("me/faces", {f"{name}/1.png": photo(0)["bytes"] for name in ("ann", "val")})
    online = {name: load_data(name)[:]["sample_id"] for name in ("me/rows", "me/faces")}
    go_offline()
    for name, expected in online.items():
        with pytest.warns(UserWarning, match="read from the cache"):
            assert load_data(name)[:]["sample_id"] == expected


def serve_photos(hub, names, **others):
    # The server lists only the folders that hold a file themselves.
    others |= {f"{name.split('/')[0]}/.keep": b"" for name in names if "/" in name}
    hub.add("me/faces", {name: photo(seed)["bytes"] for seed, name in enumerate(names)} | others)


def test_no_folder_is_lost_for_a_name_like_that_of_a_split(hub):
    serve_photos(hub, ["ann/1.png", "bo/test_1.png", "test/1.png", "val_kilmer/1.png", "banner.png"])
    for options in ({}, {"identity_column": "label"}):
        assert load_data("me/faces", **options)[:]["identity"] == ["ann", "bo", "test", "val_kilmer"]


def test_folders_of_splits_hold_just_their_own_files(hub):
    serve_photos(hub, ["train/ann/1.png", "train/test_pilot/1.png", "test/bo/1.png"])
    assert load_data("me/faces", data_split="test")[:]["identity"] == ["bo"]
    with pytest.raises(ValueError, match="has the splits"):
        load_data("me/faces")


def test_declared_splits_and_listed_labels_are_heeded(hub):
    card = b"---\nconfigs:\n- config_name: default\n  data_files:\n  - split: test\n    path: b*/*\n---\n"
    serve_photos(hub, ["ann/1.png", "bo/1.png"], **{"README.md": card})
    assert load_data("me/faces")[:]["identity"] == ["bo"]
    listing = b"file_name,identity\nann/1.png,007\nval_kilmer/1.png,7\n"
    serve_photos(hub, ["ann/1.png", "val_kilmer/1.png"], **{"metadata.csv": listing})
    assert load_data("me/faces")[:]["identity"] == ["007", "7"]


def test_folders_of_one_name_in_two_places_are_refused(hub):
    serve_photos(hub, ["ann/day1/1.png", "bo/day1/1.png"])
    with pytest.raises(ValueError, match="ann/day1 and bo/day1 would share one"):
        load_data("me/faces")


@pytest.mark.parametrize("nested", [True, False])
def test_clips_as_arrays_are_embedded(hub, nested):
    waves = np.random.default_rng(0).uniform(-1, 1, (3, 64)).astype(np.float32)
    columns = {"audio": waves.tolist(), "sampling_rate": [16_000] * 3}
    if nested:
        columns = {"speech": [{"array": wave, "sampling_rate": 16_000} for wave in waves.tolist()]}
    datasets.Dataset.from_dict(columns | {"identity": list("abc")}).to_parquet("clips.parquet")
    hub.add("me/clips", {"data/test-0.parquet": Path("clips.parquet").read_bytes()})
    encoder = Encoder(torch.nn.Identity(), transform=torch.as_tensor, modality="audio")
    assert np.array_equal(load_embeddings("me/clips", encoder=encoder, num_workers=0)["embeddings"], waves)
    batch = next(iter(IdentityDataModule("clips.parquet", encoder=encoder).val_dataloader()))
    assert np.array_equal(encoder(batch["inputs"]), waves)


def test_a_data_set_that_cannot_be_fetched_gives_the_cause(hub, go_offline):
    hub.add("me/rows", {"README.md": b"Rows", "data/test-0.parquet": parquet(identity=["a"])})
    with pytest.raises(ValueError, match="no such branch, tag or commit"):
        load_data("me/rows", data_revision="v9")
    Path("data/photos").mkdir(parents=True)
    with pytest.raises(ValueError, match=r"nothing called phtos\. Did you mean .*data/photos\?"):
        load_data("data/phtos")
    hub.outage = (402, "application/json")
    with pytest.raises(ValueError, match=r"HTTP 402.*Sorry"):
        load_data("me/rows")
    go_offline()
    with pytest.raises(ValueError, match=r"Did you mean .*data/photos"):
        load_data("data/phtos")


def test_a_gated_data_set_shows_its_files_and_refuses_them(hub, monkeypatch):
    def refuse(handler, *request):
        handler.refuse(403, "GatedRepo")

    monkeypatch.setattr("hub_server.Handler.on_resolve", refuse)
    hub.add("me/rows", {"README.md": b"Rows", "data/test-0.parquet": parquet(identity=["a"])})
    with pytest.raises(ValueError, match=r"me/rows .* is gated\. Accept its terms"):
        load_data("me/rows")
