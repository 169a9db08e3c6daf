"""A command that is stopped says so, in words and in its exit code."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from cove_lightning import Encoder
from cove_lightning.cli import plan

SIGNALS = [(signal.SIGTERM, 143, "Stopped by SIGTERM"), (signal.SIGINT, 130, "Interrupted")]


@pytest.fixture(autouse=True)
def own_handlers():
    """Handlers of the caller's, which must be back afterwards."""

    def handler(*_):
        pytest.fail("The signal reached the caller.")

    before = {number: signal.signal(number, handler) for number, _, _ in SIGNALS}
    yield
    assert [signal.signal(number, old) for number, old in before.items()] == [handler, handler]


@pytest.mark.parametrize(("number", "code", "message"), SIGNALS)
def test_a_signal_while_embedding_keeps_every_finished_batch(cove, photos, monkeypatch, number, code, message):
    forward, calls = Encoder.forward, []

    def stopping(encoder, inputs):
        calls.append(encoder._trainer is not None)
        if sum(calls) == 3:
            signal.raise_signal(number)
        return forward(encoder, inputs)

    monkeypatch.setattr(Encoder, "forward", stopping)
    assert message in cove("calibrate", *photos, "--batch-size", 8, code=code).err
    assert "16 in the cache already" in cove("calibrate", *photos, "--batch-size", 8).err


@pytest.mark.parametrize(("number", "code", "message"), SIGNALS)
@pytest.mark.parametrize("then", [lambda: 0, lambda: 1 / 0, lambda: sys.exit(0)], ids=["goes on", "fails", "exits"])
def test_a_signal_that_a_library_swallows_still_counts(cove, monkeypatch, number, code, message, then):
    def run(_):
        with suppress(BaseException):
            signal.raise_signal(number)
        return then()

    monkeypatch.setattr(plan, "run", run)
    assert cove("plan", code=code).err == f"{message}. Finished embeddings are kept.\n"


@pytest.mark.parametrize("arguments", ["plan", "--help", "verify --help"])
def test_a_closed_pipe_is_no_traceback_and_no_rejection(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "cove_lightning", *arguments.split()]
    done = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONUNBUFFERED": ""}
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "Stopped: the pipe was closed before everything was written.\n")
