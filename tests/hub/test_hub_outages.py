"""A rate limit or a web page from the Hub is named as what it is, and the cache is used where that is safe."""

import pytest
from mirrors import identities, parquet
from small_models import save_bert
from support import noisy

from cove_lightning import Gallery, Report, Verifier, load_benchmark, load_data, load_encoder
from cove_lightning.data.benchmarks.catalogue import BENCHMARKS

pytestmark = pytest.mark.filterwarnings("ignore:This copy of")
OUTAGES = {
    "rate limit": (429, "application/json", "rate limit"),
    "error page": (503, "text/html", r"web page.*HTTP 503"),
    "firewall": (403, "text/html", r"web page.*HTTP 403"),
    "login page": (200, "text/html", "web page"),
}


@pytest.fixture(params=OUTAGES)
def outage(request, hub, monkeypatch):
    """A function that starts the outage, and returns a pattern for its name."""
    status, kind, cause = OUTAGES[request.param]

    def start():
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between its tries
        hub.outage = status, kind
        return cause

    return start


def test_an_outage_is_named_and_cached_data_is_read(hub, outage):
    files = {f"data/{split}-0.parquet": parquet(label=[0, 150]) for split in ("train", "test")}
    hub.add(BENCHMARKS["landmarks"].repository, files)
    hub.add("me/rows", {"data/test-0.parquet": parquet(identity=["a", "b"])})
    online = identities(load_benchmark("landmarks", check_counts=False))
    load_data("me/rows")
    cause = outage()
    assert identities(load_benchmark("landmarks", check_counts=False)) == online
    with pytest.warns(UserWarning, match=f"{cause}.* read from the cache"):
        assert list(load_data("me/rows")["identity"]) == ["a", "b"]
    for name in ("me/other", "cub"):
        with pytest.raises(ValueError, match=cause):
            load_data(name)


@pytest.mark.parametrize("at", ["/tree/", "/resolve/"])
def test_an_outage_that_starts_during_a_download_is_named(hub, outage, at):
    hub.add("me/rows", {"data/test-0.parquet": parquet(identity=["a", "b"])})
    hub.outage_at = at
    with pytest.raises(ValueError, match=outage()):
        load_data("me/rows")


def test_a_cached_verifier_is_used_only_if_a_revision_asks_for_it(hub, outage):
    verifier = Verifier(noisy()[0][:10])
    verifier.push_to_hub("me/model")
    Verifier.from_pretrained("me/model")
    cause = outage()
    with pytest.raises(ValueError, match=f"may be out of date: .*{cause}.*HF_HUB_OFFLINE"):
        Verifier.from_pretrained("me/model")
    with pytest.warns(UserWarning, match=f"may be out of date: .*{cause}"):
        assert Verifier.from_pretrained("me/model", revision="main").num_calibration == 10
    for call in (Gallery.from_pretrained, Report.load, verifier.push_to_hub):
        with pytest.raises(OSError, match=cause):
            call("me/model")


def test_an_outage_is_named_and_a_cached_model_is_loaded(hub, outage, tmp_path):
    save_bert(tmp_path / "bert")
    for name in ("me/cached", "me/new"):
        hub.add(name, {path.name: path.read_bytes() for path in (tmp_path / "bert").iterdir()})
    before = load_encoder("me/cached").embed(["lost card"])
    cause = outage()
    assert load_encoder("me/cached").embed(["lost card"]).equal(before)
    with pytest.raises(ValueError, match=cause):
        load_encoder("me/new")
