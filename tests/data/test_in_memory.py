"""Data sets that people hold as objects, or have saved with `datasets`."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import write_photos
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from cove_lightning import Encoder, load_data, load_embeddings, load_encoder, split_by_identity

pytestmark = pytest.mark.slow
NAMES = ["ant", "bee", "cat", "dog"]


def thumbnail(image):
    return to_tensor(image.resize((4, 4)))


@pytest.fixture
def encoder():
    write_photos(Path("photos"), NAMES, each=3)
    return Encoder(torch.nn.Flatten(), transform=thumbnail)


def table():
    folder = ImageFolder("photos")
    images = [{"bytes": Path(path).read_bytes(), "path": None} for path, _ in folder.samples]
    features = datasets.Features(photo=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    return datasets.Dataset.from_dict({"photo": images, "label": folder.targets}, features)


def on_disk(dataset):
    dataset.save_to_disk("saved")
    return "saved"


def shards(*splits):
    Path("shards/data").mkdir(parents=True)
    Path("shards/README.md").write_text("A card")
    for split in splits:
        for part in range(2):
            table().shard(2, part, contiguous=True).to_parquet(f"shards/data/{split}-0000{part}-of-00002.parquet")
    return "shards"


class Own(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item, self.samples = item, ImageFolder("photos").samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, number = self.samples[index]
        return self.item(path, NAMES[number])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Own(lambda path, name: (thumbnail(Image.open(path)), name)))


class WithPaths(ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.samples[index][0]


def stacked(items):
    return {
        "pixel_values": torch.stack([thumbnail(image) for image, _ in items]),
        "labels": [each for _, each in items],
    }


RAW = {
    "Dataset": table,
    "formatted": lambda: table().with_format("torch"),
    "DatasetDict": lambda: datasets.DatasetDict(test=table()),
    "pools": lambda: datasets.DatasetDict(calibration=table().take(6), test=table().skip(6)),
    "save_to_disk": lambda: on_disk(table()),
    "saved splits": lambda: on_disk(datasets.DatasetDict(test=table())),
    "shards": lambda: shards("test"),
    "pattern": lambda: f"{shards('train', 'test')}/data/test-*.parquet",
    "list of shards": lambda: sorted(Path(shards("test")).rglob("*.parquet")),
    "ImageFolder": lambda: ImageFolder("photos"),
    "its loader": lambda: DataLoader(ImageFolder("photos"), 5, shuffle=True, drop_last=True),
    "own images": lambda: Own(lambda path, name: (Image.open(path), name)),
    "own paths": lambda: Own(lambda path, name: {"image": Path(path), "identity": name}),
    "a stream of datasets": lambda: datasets.IterableDatasetDict(test=table().to_iterable_dataset()),
    "list": lambda: list(Own(lambda path, name: (path, name))),
    "what load_data gave": lambda: load_data("photos"),
}
PREPROCESSED = {
    "ImageFolder with the transform": lambda: ImageFolder("photos", lambda image: thumbnail(image)),
    "a subclass": lambda: WithPaths("photos", thumbnail),
    "with_transform": lambda: table().with_transform(
        lambda rows: {"x": list(map(thumbnail, rows["photo"])), "label": rows["label"]}
    ),
    "shuffled loader": lambda: DataLoader(WithPaths("photos", thumbnail), 5, shuffle=True, drop_last=True),
    "collate_fn": lambda: DataLoader(ImageFolder("photos"), 5, collate_fn=stacked),
    "pixel_values": lambda: table().map(lambda row: {"pixel_values": thumbnail(row["photo"])}, remove_columns="photo"),
    "stream": lambda: DataLoader(Stream(), 5),
}


@pytest.mark.parametrize("form", RAW | PREPROCESSED)
def test_every_form_gives_the_embeddings_and_names_of_the_folder(encoder, form):
    data, expected = (RAW | PREPROCESSED)[form](), load_embeddings("photos", encoder=encoder)
    random = torch.get_rng_state()
    found = load_embeddings(data, encoder=encoder)
    assert torch.equal(found["embeddings"], expected["embeddings"])
    assert (found["identities"], found.encoder) == (expected["identities"], expected.encoder)
    assert len(set(found["sample_ids"])) == 12
    assert torch.equal(torch.get_rng_state(), random)
    if form in RAW:
        assert torch.equal(encoder.embed(load_data(data)["image"]), expected["embeddings"])
    else:
        with pytest.raises(ValueError, match="give the data to load_embeddings"):
            load_data(data)


@pytest.mark.parametrize("kind", [ImageFolder, WithPaths])
def test_a_subset_or_a_sampler_keeps_its_own_samples_once(encoder, kind):
    whole, folder = load_embeddings("photos", encoder=encoder), kind("photos", thumbnail)
    for data in (
        Subset(Subset(folder, [11, 1, 4, 7]), [1, 2, 0]),
        DataLoader(folder, sampler=SubsetRandomSampler([4, 1, 11, 4])),
    ):
        found = load_embeddings(data, encoder=encoder)
        assert torch.equal(found["embeddings"], whole["embeddings"][[1, 4, 11]])
        assert found["identities"] == ["ant", "bee", "dog"]


def test_another_transform_is_never_dropped(encoder):
    for kind in (ImageFolder, WithPaths):
        with pytest.raises(ValueError, match=r"other tensors than the encoder's.*transform=dataset.transform"):
            load_embeddings(kind("photos", lambda image: 1 - thumbnail(image)), encoder=encoder)
    with pytest.raises(ValueError, match="own preprocessing gives"):
        load_embeddings(TensorDataset(torch.ones(4, 3, 9, 9), torch.arange(4)), encoder=encoder)
    cropped = ImageFolder("photos", lambda image: image.crop((0, 0, 20, 20)))
    expected = encoder.embed([image for image, _ in cropped])
    assert torch.equal(load_embeddings(cropped, encoder=encoder)["embeddings"], expected)


def test_unreadable_items_are_named_or_skipped_with_their_labels(encoder):
    data = Own(lambda path, name: (None if path.endswith("bee/1.png") else Image.open(path), name))
    with pytest.raises(ValueError, match=r"(?s)sample 4.*skip_unreadable"):
        load_embeddings(data, encoder=encoder, batch_size=3)
    found = load_embeddings(data, encoder=encoder, batch_size=3, skip_unreadable=True)
    assert found["sample_ids"] == [str(row) for row in range(12) if row != 4]
    assert found["identities"].count("bee") == 2


def test_a_split_must_be_chosen(encoder):
    both = datasets.DatasetDict(train=table(), test=table().take(3))
    for data, count in ((both, 3), (on_disk(both), 3), (shards("train", "test"), 12)):
        with pytest.raises(ValueError, match="Choose one with `data_split`"):
            load_data(data)
        assert len(load_data(data, data_split="test")) == count


def test_a_folder_of_identities_may_have_a_parquet_file_beside_them(encoder):
    table().take(1).to_parquet("photos/notes.parquet")
    with pytest.warns(match="no known suffix"):
        assert len(load_data("photos")) == 12


def test_a_part_of_two_sided_data_keeps_its_labels_and_flags_are_sides():
    rows = [
        f"item {number} {word},id{number},{word == 'red'},{word}" for number in range(8) for word in ("red", "blue")
    ]
    Path("items.csv").write_text("\n".join(["text,identity,is_query,sessions", *rows]))
    part = split_by_identity(load_data("items.csv", side_column="is_query"), {"a": 0.5, "b": 0.5})["b"]
    found = load_embeddings(part, encoder=load_encoder("trigrams"))
    assert (found["sides"], found["sessions"]) == (["probe", "reference"] * 4, ["red", "blue"] * 4)
    assert found["sample_ids"] == list(part["sample_id"])


@pytest.mark.parametrize(
    "given",
    [42, None, ["a", "b"], {"a": 1}, np.ones((4, 2)), torch.ones(4, 2), pd.DataFrame({"text": ["a"]}), iter([]), Image],
    ids=lambda each: type(each).__name__,
)
def test_whatever_else_is_given_as_data_is_told_what_is_taken(given):
    for call in (load_data, lambda data: load_embeddings(data, encoder=load_encoder("trigrams"))):
        with pytest.raises(ValueError, match="DatasetDict, an ImageFolder, or a torch data set or loader"):
            call(given)


def test_a_sampler_that_picks_at_random_is_refused(encoder):
    from pytorch_metric_learning.samplers import MPerClassSampler

    folder = ImageFolder("photos", thumbnail)
    with pytest.raises(ValueError, match=r"Give `loader\.dataset`"):
        load_embeddings(
            DataLoader(folder, sampler=MPerClassSampler(folder.targets, 1, length_before_new_iter=4)), encoder=encoder
        )


def test_a_side_that_means_something_else_is_not_read(encoder):
    with pytest.warns(match="The column side .* is not read"):
        assert "side" not in load_data(table().add_column("side", ["left", "right"] * 6)).features
