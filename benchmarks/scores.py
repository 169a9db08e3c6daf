"""What the whitened score and its advice cost, and how fast trigrams are: python benchmarks/scores.py"""

import random
import string
from functools import partial

from measuring import announce, embeddings_for, side_by_side, table

from cove_lightning import evaluate, load_encoder
from cove_lightning.evaluation.inputs import read_inputs
from cove_lightning.evaluation.measuring import measure
from cove_lightning.evaluation.protocol import Protocol
from cove_lightning.evaluation.settings import Settings

TEXTS = 100_000


def without_advice(embeddings, identities, **settings):
    rows = read_inputs(Settings(), embeddings, identities).rows
    return measure(Protocol(rows, Settings(**settings)))


def product_names(count):
    """Five words of random letters and digits, about 35 characters in all."""
    words = random.Random(0)
    alphabet = string.ascii_letters + string.digits + "-"
    return [" ".join("".join(words.choices(alphabet, k=words.randint(3, 9))) for _ in range(5)) for _ in range(count)]


if __name__ == "__main__":
    announce()
    data = embeddings_for([5] * 4000, 768)
    works = {
        "cosine, without advice": partial(without_advice, *data),
        "cosine, with the advice's run": partial(evaluate, *data),
        "cosine, a 20% cohort held out": partial(evaluate, *data, cohort=0.2),
        "whitened": partial(evaluate, *data, score="whitened"),
    }
    table(["20,000 x 768", "median seconds"], ([name, f"{each:.2f}"] for name, each in side_by_side(works, 3).items()))
    seconds = side_by_side({"embed": partial(load_encoder("trigrams").embed, product_names(TEXTS))}, 3)["embed"]
    print(f"\nTrigrams: {TEXTS / seconds:,.0f} texts a second.")
