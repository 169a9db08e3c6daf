"""Enrolling, saving and searching large galleries of width 512: python benchmarks/gallery.py [sizes]"""

import sys
import tempfile
from functools import partial

from measuring import announce, embeddings_for, in_own_process, table, timed

from cove_lightning import Gallery

WIDTH, PROBES = 512, 2000


def make(size):
    return [list(embeddings_for([1] * size, WIDTH))]


def enrol(folder, data):
    """The caller's float32 embeddings are in memory until the gallery is built, and count towards the peak."""
    galleries = []
    seconds = timed(lambda: galleries.append(Gallery(*data, fpir=0.01)))
    data.clear()
    return seconds, timed(lambda: galleries[0].save_pretrained(folder))


def probes():
    return embeddings_for([PROBES], WIDTH)[:1]


def use(folder, embeddings):
    galleries = []
    return (
        timed(lambda: galleries.append(Gallery.from_pretrained(folder))),
        timed(lambda: galleries[0].search(embeddings)),
        timed(lambda: galleries[0].add(embeddings[:1], ["new"])),
    )


def rows(sizes):
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            building, _, peak, _ = in_own_process(partial(make, size), partial(enrol, folder))
            using, _, peak_in_use, _ = in_own_process(probes, partial(use, folder))
        yield f"{size:,}", *(f"{each:.2f}" for each in (*building, peak, *using, peak_in_use))


if __name__ == "__main__":
    announce()
    table(
        ["identities", "enrol, s", "save, s", "peak GB", "load, s", f"{PROBES:,} probes, s", "add one, s", "peak GB"],
        rows(list(map(int, sys.argv[1:])) or (100_000, 300_000, 1_000_000)),
    )
