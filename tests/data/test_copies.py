"""Copies of one image, parts of one file, and a data set's own transform."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torchvision.transforms.functional import to_tensor

from cove_lightning import COVECallback, Encoder, IdentityDataModule, Report, evaluate, load_data, load_embeddings
from cove_lightning.data.source import counted_ids

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
FAR = 0.1


@pytest.fixture
def encoder():
    """Also writes 20 identities of 2 photos. Only a corner is alike within an identity, so not all of them match."""
    random = np.random.default_rng(0)
    for identity in range(20):
        Path(f"photos/p{identity}").mkdir(parents=True)
        corner = random.integers(0, 255, (4, 4, 3), dtype=np.uint8)
        for view in range(2):
            pixels = random.integers(0, 255, (16, 16, 3), dtype=np.uint8)
            pixels[:4, :4] = corner
            Image.fromarray(pixels).save(f"photos/p{identity}/{view}.png")
    return Encoder(torch.nn.Flatten(), transform=lambda image: to_tensor(image) - 0.5)


def embedded(source, encoder, **options):
    return load_embeddings(source, encoder=encoder, num_workers=0, **options)


def copy_all(suffix=".png"):
    for path in list(Path("photos").glob("*/*")):
        copy = path.with_name(f"{path.stem} copy{suffix}")
        shutil.copy(path, copy) if suffix == ".png" else Image.open(path).save(copy)


def validated(encoder, data):
    trainer = Trainer(callbacks=[COVECallback(far=FAR)], **QUIET)
    return trainer.validate(encoder, IdentityDataModule(data), verbose=False)[0]["val_tar_far_1e_1"]


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_copies_count_once_and_a_saved_file_keeps_every_id(encoder, cove, suffix):
    expected = evaluate(**embedded("photos", encoder), far=FAR)
    assert expected.result(FAR).tar < 0.9
    copy_all(suffix)
    saved = embedded("photos", encoder)
    saved.save("photos.npz")
    for each in (saved, load_embeddings("photos.npz")):
        assert evaluate(**each, far=FAR).results == expected.results
    for each in (np.load("photos.npz"), load_embeddings("photos.npz", labelled=False)):
        assert len(set(each["sample_ids"])) == 80
    if suffix == ".png":
        printed = cove("evaluate", "--data", "photos.npz", "--far", FAR)
        assert (printed.out + printed.err).count("copies of another") == 1
        report = Report.load("cove-output")
        assert (report.results, report.data["copies"]) == (expected.results, 40)


def test_the_data_module_counts_copies_once_except_in_training(encoder):
    expected = validated(encoder, "photos")
    copy_all()
    assert validated(encoder, "photos") == expected
    module = IdentityDataModule("photos", train="photos", encoder=encoder, batch_size=80)
    for loader, count in ((module.test_dataloader(), 40), (module.train_dataloader(), 80)):
        assert len(set(next(iter(loader))["sample_ids"])) == count


def test_a_copy_on_the_other_side_or_in_another_session_is_no_match(encoder):
    copy_all()
    for column, values in (("sides", ("probe", "reference")), ("sessions", "12")):
        rows = [
            f"photos/p{n}/0{end}.png,p{n},{value}"
            for n in range(20)
            for end, value in zip(("", " copy"), values, strict=True)
        ]
        Path("rows.csv").write_text("\n".join([f"path,identity,{column}", *rows]))
        with pytest.raises(ValueError, match="no genuine trial"):
            evaluate(**embedded("rows.csv", encoder), far=FAR)


def test_a_trial_list_finds_copies_by_their_own_names(encoder):
    copy_all()
    Path("trials.txt").write_text("1\tp0/0 copy.png\tp0/0.png\n0\tp0/0.png\tp1/1 copy.png\n0\tp2/0.png\tp3/0.png\n")
    saved = embedded("photos", encoder, trials="trials.txt")
    probes, references = (saved["trials"][side].tolist() for side in (0, 1))
    assert (probes, references, len(set(saved["sample_ids"]))) == ([0, 1, 9], [1, 6, 13], 8)
    assert evaluate(**saved, far=0.5).trials is not None  # and no warning says that its one match was left out


def test_a_shared_id_never_takes_that_of_another_sample():
    found = counted_ids("aaab", ["1", "1", "2", "2"], ["x", "y", "x", "x"])
    assert found[0] == found[2] != found[1]
    assert found[3] == "2"


@pytest.mark.parametrize("column", ["start", "Start Time", "offset", "x_min", "x1", "bbox"])
def test_rows_that_name_parts_of_one_file_are_refused(column):
    def write(files, places):
        pyarrow.parquet.write_table(
            pyarrow.table({"path": files, column: places, "identity": ["p", "p"]}), "rows.parquet"
        )
        return "rows.parquet"

    places = [[0, 0, 4, 4], [4, 4, 8, 8]] if column == "bbox" else [0.0, 1.5]
    with pytest.raises(ValueError, match="stretches or boxes"):
        load_data(write(["a.wav", "./a.wav"], places))
    assert len(load_data(write(["a.wav", "b.wav"], places))) == 2
    assert len(load_data(write(["a.wav", "a.wav"], places[:1] * 2))) == 2


def test_parts_are_refused_in_pairs_and_in_data_sets_too(encoder):
    header, options = "a,start_a,b,start_b,same\n", {"pair_columns": ["a", "b", "same"]}
    Path("pairs.csv").write_text(header + "x.wav,0,y.wav,1,1\nx.wav,0,z.wav,2,0\n")
    assert len(load_data("pairs.csv", **options)) == 3
    Path("pairs.csv").write_text(header + "x.wav,0,y.wav,1,1\nx.wav,5,y.wav,1,0\n")
    with pytest.raises(ValueError, match="differ in start_a,"):
        load_data("pairs.csv", **options)
    image = {"bytes": Path("photos/p0/0.png").read_bytes(), "path": None}
    boxes = datasets.Dataset.from_dict(
        {"image": [image] * 2, "identity": ["p"] * 2, "box": [[0, 0, 4, 4], [4, 4, 8, 8]]}
    )
    boxes = boxes.cast_column("image", datasets.Image())
    boxes.to_parquet("boxes.parquet")
    with pytest.raises(ValueError, match="differ in box"):
        load_data("boxes.parquet")
    with pytest.raises(ValueError, match="differ in box"):
        IdentityDataModule(boxes, encoder=encoder).val_dataloader()
    cut = boxes.with_transform(lambda rows: {"image": list(map(Image.Image.crop, rows["image"], rows["box"]))})
    batch = next(iter(IdentityDataModule(cut, encoder=encoder).val_dataloader()))
    assert len(set(batch["sample_ids"])) == 2
    assert not torch.equal(*encoder(batch["inputs"]))


def test_a_data_sets_transform_is_applied_or_refused(encoder):
    data = load_data("photos")
    corners = data.with_transform(
        lambda rows: {"image": [each.crop((0, 0, 4, 4)) for each in rows["image"]]}, columns=["image"]
    )
    assert validated(encoder, corners) == 1
    batch = next(iter(IdentityDataModule(data, train=corners, encoder=encoder).train_dataloader()))
    assert encoder(batch["inputs"]).shape == (32, 48)
    for key in ("image", "pixel_values"):
        tensors = data.with_transform(lambda rows, key=key: rows | {key: list(map(to_tensor, rows["image"]))})
        with pytest.raises(ValueError, match="transform must return"):
            next(iter(IdentityDataModule(tensors, encoder=encoder).val_dataloader()))
