"""Serve a gallery's guarantee from a faiss index: pip install faiss-cpu && python gallery/faiss_index.py

The gallery sets the threshold and faiss does the searching. An approximate index that scores whole vectors keeps the
guarantee, since it can only miss a match. One that compresses them does not, unless its best is scored again in full.
"""

import faiss
import numpy as np

from cove_lightning import Gallery


def unit(embeddings):
    """The inner product of unit vectors is their cosine."""
    rows = np.array(embeddings, dtype=np.float32, order="C")
    faiss.normalize_L2(rows)
    return rows


class Service:
    """An index that is kept in step with a gallery."""

    def __init__(self, embeddings, identities, *, fpir):
        self.gallery, self.names = Gallery(embeddings, identities, fpir=fpir), list(identities)
        self.index = faiss.IndexFlatIP(self.gallery.width)
        self.index.add(unit(embeddings))
        self.threshold = self.gallery.cosine_threshold()

    def add(self, embeddings, identities, *, unsearched=False):
        self.gallery.add(embeddings, identities, unsearched=unsearched)
        # More references give a stranger more chances, so the threshold moves before they can be found.
        self.threshold = self.gallery.cosine_threshold()
        self.names += list(identities)
        self.index.add(unit(embeddings))

    def search(self, probes):
        """Each probe's identity, or None."""
        cosines, rows = (each[:, 0].tolist() for each in self.index.search(unit(probes), 1))
        return [self.names[row] if cosine > self.threshold else None for cosine, row in zip(cosines, rows, strict=True)]


if __name__ == "__main__":
    random = np.random.default_rng(0)
    things = random.normal(size=(6000, 64))
    references, probes = (things + 0.7 * random.normal(size=things.shape) for _ in range(2))
    names = [f"item {row}" for row in range(2000)]

    service = Service(references[:1000], names[:1000], fpir=0.02)
    service.add(references[1000:2000], names[1000:], unsearched=True)  # no search decided who these are
    found = service.search(probes)
    right = np.mean([match == name for match, name in zip(found, names, strict=False)])
    false = np.mean([match is not None for match in found[2000:]])
    print(f"Above a cosine of {service.threshold:.4f}, {right:.1%} of enrolled probes are found.")
    print(f"{false:.1%} of strangers get a match, where 2% may on average.")
