"""Who can open the cache, and embedding that leaves nothing in it."""

import multiprocessing
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from PIL import Image
from support import write_photos
from torchvision.transforms.functional import to_tensor

from cove_lightning import Encoder, InputWarning, load_embeddings
from cove_lightning.cli import preparing
from cove_lightning.cli.requests import Model, Preparation
from cove_lightning.data.reading import read_source
from cove_lightning.encoders.machine import Machine


def thumbnails():
    return Encoder(torch.nn.Flatten(), transform=lambda image: to_tensor(image.resize((4, 4))))


@pytest.fixture
def embed(tmp_path):
    write_photos(tmp_path / "photos", ["cup", "mug", "pot"], each=2)
    umask = os.umask(0o022)
    yield lambda **options: load_embeddings("photos", encoder=thumbnails(), **options)
    os.umask(umask)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_the_default_cache_is_private_though_an_earlier_release_made_it(embed):
    Path("assets/cove-lightning").mkdir(parents=True)
    embed(num_workers=0)
    assert (mode("assets"), mode("assets/cove-lightning")) == (0o755, 0o700)


def test_in_a_users_folder_only_what_we_wrote_becomes_private(embed):
    earlier, listing = Path("mine", f"v1-{'a' * 24}"), Path("mine", f"unusable-{'b' * 12}.txt")
    for folder in (earlier, Path("mine/v1-holiday")):
        folder.mkdir(parents=True)
    listing.touch()
    embed(cache_dir="mine", num_workers=0)
    (new,) = Path("mine").glob("*/*.safetensors")
    assert list(map(mode, (new.parent, earlier, listing))) == [0o700, 0o700, 0o600]
    assert (mode("mine"), mode("mine/v1-holiday")) == (0o755, 0o755)


def test_a_cache_that_cannot_be_written_is_refused(embed):
    Path("taken").touch()
    with pytest.raises(ValueError, match="Choose another `cache_dir`"):
        embed(cache_dir="taken", num_workers=0)


def test_embeddings_and_doubts_that_are_not_added_leave_nothing(embed):

    Image.new("RGB", (8, 8), "red").save("photos/cup/blank.png")
    with pytest.warns(InputWarning, match="blank"):
        held = embed(cache_dir="cache", num_workers=0, add_to_cache=False)
    assert not Path("cache").exists()
    with pytest.warns(InputWarning, match="blank"):
        kept = embed(cache_dir="cache", num_workers=0)
    assert np.array_equal(held["embeddings"], kept["embeddings"])
    assert held.doubts == kept.doubts


def embed_as_rank(rank, port):
    os.environ |= {"LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    machine = Machine(accelerator="cpu", devices=2, batch_size=2, cache_dir="cache", num_workers=0, add_to_cache=False)
    options = Preparation(model=Model(encoder=f"{__name__}:thumbnails"), machine=machine)
    if loaded := preparing.embedded({"probes": read_source("photos", options.reading)}, options):
        loaded["probes"].save("probes.npz")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_add_nothing_either(embed):
    torch.multiprocessing.start_processes(embed_as_rank, (find_free_network_port(),), nprocs=2, start_method="fork")
    assert not Path("cache").exists()
    assert np.array_equal(load_embeddings("probes.npz")["embeddings"], embed(num_workers=0)["embeddings"])


def test_no_worker_is_spawned_by_default(embed, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert embed()["embeddings"].shape == (6, 48)  # a worker could not be sent the lambda
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_the_list_of_unreadable_samples_is_private_and_probes_leave_none(embed):
    for name in ("photos/cup/a.png", "photos/mug/b.png"):
        Path(name).write_text(name)
    embed(cache_dir="cache", num_workers=0, skip_unreadable=True, add_to_cache=False)
    assert not Path("cache").exists()
    embed(cache_dir="cache", num_workers=0, skip_unreadable=True)
    assert [mode(path.parent) for path in Path("cache").rglob("unusable-*.txt")] == [0o700]
    assert not list(Path("cache").glob("*.txt"))
