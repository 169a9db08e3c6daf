"""A push leaks nothing and loses nothing, a stale copy decides nothing, and a refusal keeps its reason."""

from pathlib import Path

import pytest
from support import noisy

from cove_lightning import Gallery, Verifier, load_data

ROWS = noisy()[0][::3]


@pytest.fixture
def gallery():
    return Gallery(ROWS, range(40), fpir=0.1)


@pytest.mark.parametrize("how", [{}, {"private": True}, {"dry_run": True}, {"create_pr": True}])
def test_embeddings_go_to_a_public_repository_only_if_that_is_asked_for(hub, gallery, how):
    hub.add("me/open", {})
    for each in (gallery, Verifier(ROWS)):
        with pytest.raises(ValueError, match="me/open is public"):
            each.push_to_hub("me/open", **how)
    assert {method for method, _, _ in hub.requests} <= {"GET", "HEAD"}
    assert "gallery.json" in gallery.push_to_hub("me/open", **how | {"private": False}).files


def test_files_that_the_hub_would_ignore_are_refused_before_the_commit(hub, gallery):
    gallery.push_to_hub("me/people")
    repository = hub.repositories["me/people"]
    head = repository.commit(repository.files | {".gitignore": b"*.safetensors\n"})
    gallery.remove(0)
    with pytest.raises(ValueError, match=r"ignore gallery-\w+\.safetensors"):
        gallery.push_to_hub("me/people")
    assert repository.refs["main"] == head


def test_a_push_undoes_no_change_that_it_has_not_seen(hub, gallery):
    gallery.push_to_hub("me/people")
    mine = Gallery.from_pretrained("me/people")
    for name in (0, 1):
        gallery.remove(name)
        gallery.push_to_hub("me/people")
    with pytest.raises(ValueError, match="was changed since"):
        mine.push_to_hub("me/people")
    assert len(Gallery.from_pretrained("me/people")) == 38


def test_a_cached_gallery_is_used_only_if_the_hub_vouches_for_it_or_it_is_asked_for(
    hub, gallery, go_offline, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between its tries
    gallery.push_to_hub("me/people")
    Gallery.from_pretrained("me/people")
    repository = hub.repositories.pop("me/people")
    with pytest.raises(OSError, match="no such repository"):
        Gallery.from_pretrained("me/people")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ValueError, match="may be out of date: the Hub cannot be reached"):
        Gallery.from_pretrained("me/people")
    assert len(Gallery.from_pretrained("me/people", revision=repository.refs["main"])) == 40
    go_offline()
    assert len(Gallery.from_pretrained("me/people")) == 40


@pytest.mark.parametrize(
    ("status", "reason"),
    [(403, "The private storage is used up"), (429, "Too many commits in an hour"), (402, "No egress is left")],
)
def test_the_hubs_own_reason_is_told(hub, gallery, monkeypatch, status, reason):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.refusal, hub.outage_at = (status, reason), "/commit/"
    with pytest.raises(OSError, match=reason):
        gallery.push_to_hub("me/people")
    hub.outage_at = ""
    with pytest.raises(OSError, match=reason):
        Gallery.from_pretrained("me/people")
    if status != 403:
        with pytest.raises(ValueError, match=reason):
            load_data("me/rows")


def test_a_gate_and_a_mistyped_folder_are_named(hub, gallery):
    hub.add("them/gated", {}, gated=True)
    for call in (Gallery.from_pretrained, gallery.push_to_hub):
        with pytest.raises(OSError, match=r"it is gated.*ask for access"):
            call("them/gated")
    Path("saved/people").mkdir(parents=True)
    hub.refusal = 401, "Invalid username or password."  # as the Hub answers someone who is not logged in
    with pytest.raises(OSError, match=r"not a folder \(but saved/people is\).*no such repository"):
        Gallery.from_pretrained("saved/peple")
