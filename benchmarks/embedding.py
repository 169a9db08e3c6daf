"""The command's embedding beside a bare loop, and listing a large folder: python benchmarks/embedding.py"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from measuring import announce, side_by_side, table, timed
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from cove_lightning import load_data, load_embeddings, load_encoder

MODEL, PHOTOS = "timm/resnet18.a1_in1k", 2000


def write_photos(root):
    random = np.random.default_rng(0)
    for index in range(PHOTOS):
        (root / str(index // 5)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (30, 40, 3), dtype=np.uint8)).resize((400, 300)).save(
            root / f"{index // 5}/{index}.jpg"
        )


def bare(root, batch_size, workers):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = (
        timm.create_model(f"hf-hub:{MODEL}", pretrained=True, num_classes=0)
        .eval()
        .to(device, memory_format=torch.channels_last)
    )
    data = ImageFolder(root, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    with torch.inference_mode():
        batches = DataLoader(data, batch_size, num_workers=workers, pin_memory=device == "cuda")
        return torch.cat([model(images.to(device, memory_format=torch.channels_last)) for images, _ in batches]).cpu()


def command(root):
    """From the folder to embeddings in memory, with an empty cache: listing, hashing and writing are all counted."""
    with tempfile.TemporaryDirectory() as cache:
        return load_embeddings(root, encoder=load_encoder(MODEL), cache_dir=cache)


if __name__ == "__main__":
    announce()
    with tempfile.TemporaryDirectory() as scratch:
        photos, many = Path(scratch, "photos"), Path(scratch, "many")
        write_photos(photos)
        loops = {
            f"bare loop, batch {size}, {workers} workers": partial(bare, photos, size, workers)
            for size, workers in ((8, 0), (16, 0), (32, 0), (16, 2))
        }
        times = side_by_side(loops | {"cove, default options": partial(command, photos)})
        best = min(times[name] for name in loops)
        table(
            [f"{PHOTOS:,} JPEGs, ResNet-18", "images a second", "of the best bare loop"],
            ([name, f"{PHOTOS / each:.0f}", f"{best / each:.0%}"] for name, each in times.items()),
        )
        for index in range(30_000):
            (many / str(index // 10)).mkdir(parents=True, exist_ok=True)
            (many / f"{index // 10}/{index}.jpg").touch()
        print(f"\nListing 30,000 files in 3,000 folders: {timed(partial(load_data, many)):.2f} s")
