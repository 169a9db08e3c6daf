import gc
import os
import sys
import warnings
from functools import cache
from urllib.parse import urlsplit

# These are read when the libraries are imported.
os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MPLBACKEND": "Agg",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

import huggingface_hub.constants
import numpy as np
import pytest
from hub_server import HubServer
from hypothesis import HealthCheck, settings
from support import shared_file, write_photos

from cove_lightning.cli.main import main
from cove_lightning.core.scoring import screening

EXACT_INT8 = cache(screening._is_exact)

# Property tests are seeded, and have no clock. The examples of a test share its folder, and overwrite its files.
settings.register_profile(
    "quick", max_examples=50, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False)
settings.load_profile("quick")


def pytest_collection_finish():
    """Spares every later garbage collection a walk through all that torch, Lightning and transformers have loaded."""
    gc.freeze()


@pytest.fixture(autouse=True)
def without_lazy_modules(monkeypatch, request):
    """Hypothesis asks every loaded module for its file, on which SpeechBrain's stand-ins import absent libraries."""
    if request.node.get_closest_marker("hypothesis"):
        for name, module in list(sys.modules.items()):
            if type(module).__module__.startswith("speechbrain"):
                monkeypatch.delitem(sys.modules, name)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, request):
    """Keeps each test's files in its own folder, and its requests on this machine unless it is marked `download`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    # `datasets` is slow to import, and reads the variable only then.
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets-cache"))
    if "datasets" in sys.modules:
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    elsewhere = ("GET", "HEAD") if request.node.get_closest_marker("download") else ()
    client = type(huggingface_hub.get_session())  # of whichever HTTP library this version uses
    send = client.send

    def guarded(session, request, **options):
        local = urlsplit(str(request.url)).hostname == "127.0.0.1"
        assert request.method in elsewhere or local, f"{request.method} {request.url}"
        return send(session, request, **options)

    monkeypatch.setattr(client, "send", guarded)


@pytest.fixture(autouse=True)
def screened_wherever_exact(monkeypatch, request):
    """Screening hangs on a timing, which a test of it must not. Slow tests keep that: int8 can be 25 times slower."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(screening, "is_worthwhile", EXACT_INT8)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HubServer() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Before 1.0 the client keeps its own copy of that.
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        # Before 5.0 transformers keeps its own copy of the cache's path.
        monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(tmp_path / "hub-cache"), raising=False)
        # transformers keeps one client, which would go on retrying an earlier test's closed server.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", server.url)
        monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)
        monkeypatch.setenv("HF_TOKEN", server.token)
        yield server


@pytest.fixture
def go_offline(monkeypatch):
    """A function that has the effect of HF_HUB_OFFLINE. Before 1.0 the client reads that as it opens a session."""
    reset = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)

    def go():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        reset()

    yield go
    reset()


@pytest.fixture(scope="session")
def omniglot():
    with np.load(shared_file("omniglot_resnet18.npz")) as arrays:
        return dict(arrays)


@pytest.fixture
def photos(tmp_path):
    """Writes 30 identities of 3 photos and a small model, and returns the options that name them."""
    from small_models import save_timm  # it brings timm and transformers

    write_photos(tmp_path / "photos", [f"item{index}" for index in range(30)], each=3)
    save_timm(tmp_path / "model", "test_resnet")
    return "--data photos --encoder model --image-size 32 --cache-dir cache --num-workers 0".split()  # noqa: SIM905


@pytest.fixture
def cove(capsys):
    """Runs the command in this process, checks its exit code, and returns what it printed.

    A warning of ours is an error here too, unless the test names a part of it as `warns`.
    """

    def run(*arguments, code=0, warns=None):
        with warnings.catch_warnings(action="default" if warns else None):
            found = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == code, printed.err
        assert warns is None or warns in printed.err, printed.err
        return printed

    return run
