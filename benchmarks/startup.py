"""A process that decides one pair of texts, beside bare sentence-transformers: python benchmarks/startup.py"""

import os
import statistics
import subprocess
import sys
import tempfile

from measuring import announce, table

from cove_lightning import Verifier, load_encoder

MODEL, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 3
PROGRAMS = {
    "bare sentence-transformers": f"""
from sentence_transformers import SentenceTransformer
SentenceTransformer({MODEL!r}).encode(["a mug", "a cup"])
""",
    "`Verifier.verify` with an encoder": f"""
from cove_lightning import Verifier, load_encoder
Verifier.from_pretrained(sys.argv[1]).verify(["a mug"], ["a cup"], encoder=load_encoder({MODEL!r}))
""",
    "`cove verify`": """
from cove_lightning.cli.main import main
main(["verify", "--verifier", sys.argv[1], "a mug", "a cup"])
""",
}
WATCHED = ("timm", "datasets", "matplotlib", "lightning")
ENDING = f"print(', '.join(name for name in {WATCHED} if sys.modules.get(name)) or 'none')"


def run(program, folder):
    """The processor seconds and peak gigabytes of a new process, and which of the watched libraries it loaded."""
    command = [sys.executable, "-c", f"import sys{program}{ENDING}", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        loaded = process.stdout.read().splitlines()[-1]
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, loaded


def row(name, folder):
    seconds, gigabytes, loaded = zip(*(run(PROGRAMS[name], folder) for _ in range(ROUNDS)), strict=True)
    return name, f"{statistics.median(seconds):.1f}", f"{statistics.median(gigabytes):.2f}", loaded[0]


if __name__ == "__main__":
    announce()
    encoder = load_encoder(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        calibration = encoder.embed([f"item {number}" for number in range(50)])
        Verifier(calibration, far=1e-2, encoder=encoder).save_pretrained(folder)
        table(["process", "processor seconds", "peak GB", "it loads"], (row(name, folder) for name in PROGRAMS))
