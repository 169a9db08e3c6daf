"""Small copies of the benchmarks' Hub mirrors."""

import io

import datasets
import numpy as np
from PIL import Image

from cove_lightning.data.benchmarks.catalogue import BENCHMARKS


def photo(seed):
    stream = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)).save(stream, "png")
    return {"bytes": stream.getvalue(), "path": None}


def parquet(first_seed=0, **columns):
    count, stream = len(next(iter(columns.values()))), io.BytesIO()
    photos = [photo(first_seed + row) for row in range(min(count, 200))]
    images = [photos[row % len(photos)] for row in range(count)]
    datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image()).to_parquet(stream)
    return stream.getvalue()


def serve(hub, name, gated=False, **splits):
    files = {
        f"data/{split}-00000-of-00001.parquet": parquet(1000 * index, **columns)
        for index, (split, columns) in enumerate(splits.items())
    }
    hub.add(BENCHMARKS[name].repository, files, sha=BENCHMARKS[name].revision, gated=gated).commit({})


def identities(pools):
    return [set(pools[name].unique("identity")) for name in ("calibration", "test")]
