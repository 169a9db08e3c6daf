import re
from dataclasses import replace

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from support import HOSTILE, noisy

from cove_lightning import Report, Verifier, evaluate
from cove_lightning.hub import card

pytestmark = pytest.mark.slow
THEIR_CARD = """---
# keep this comment
language: no
tags: [a,   b]
empty: ~
model-index:
  - name: theirs   # and this
    results:
      - task: {type: classification}
        dataset: {type: d, name: D}
        metrics:
          - {type: accuracy, value: 0.50, odd: field}
  - just a string

# about the licence
license: mit
---
# Their model

Prose with {{braces}}.
"""


def make_report(noise=0.9):
    embeddings, identities = noisy(noise=noise)
    names, groups = (
        [f"secret-{each}" for each in identities.tolist()],
        [f"secret-group-{each % 2}" for each in identities],
    )
    report = evaluate(
        embeddings,
        names,
        groups=groups,
        sample_ids=[f"secret/{row}.png" for row in range(120)],
        far=(0.05, 1e-5),
        draws=3,
        diagnostics=True,
    )
    local = {"name": "/home/secret/place", "local": True}
    return replace(
        report,
        encoder=local | {"weights": "abc"},
        data=local | {"calibration": local},
        previews={"secret": {"text": "secret"}},
    )


def front_matter(text):
    return yaml.safe_load(text.split("---")[1])


def commits(hub):
    return sum("/commit/" in path for path in hub.paths("POST"))


def test_a_new_repository_is_private_and_gets_one_commit_without_secrets(hub):
    report = make_report()
    push = report.push_to_hub("me/model")
    repository = hub.repositories["me/model"]
    assert (repository.private, commits(hub), push.url) == (
        True,
        1,
        f"{hub.url}/me/model/commit/{repository.refs['main']}",
    )
    assert set(push.files) == {
        "README.md",
        *(f"cove/default/{name}" for name in ("report.json", "report.md", "tar.png", "far.png", "spread.png")),
        *(f"cove/default/report-{name}.png" for name in ("scores", "det")),
    }
    assert not any(b"secret" in content for content in repository.files.values())
    (result,) = ModelCard(repository.files["README.md"].decode()).data.eval_results
    assert (result.metric_type, result.metric_value) == ("tar_far_5e_2", round(report.result(0.05).tar, 6))
    loaded = Report.load("me/model")
    assert (loaded.results, loaded.encoder["weights"]) == (report.results, "abc")
    report.push_to_hub("me/open", private=False)
    assert not hub.repositories["me/open"].private


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_their_card_stays_and_a_second_push_replaces_the_first(hub, newline):
    theirs = THEIR_CARD.replace("\n", newline)
    repository, second = hub.add("me/model", {"README.md": theirs.encode(), "model.bin": b"weights"}), make_report(0.5)
    make_report().push_to_hub("me/model")
    second.push_to_hub("me/model")
    text = repository.files["README.md"].decode()
    (ours,) = re.findall(r"(?s) *- task:\s+type: verification.*?report\.md\r?\n", text)
    assert text.replace(ours, "").startswith(theirs)
    assert text.count(":start -->") == 1
    entry, _ = entries = front_matter(text)["model-index"]
    assert (len(entries), entry["results"][-1]["metrics"][0]["value"]) == (2, round(second.result(0.05).tar, 6))
    assert (repository.files["model.bin"], repository.private) == (b"weights", False)


def test_reports_of_other_names_stand_side_by_side(hub):
    reports = {"cub": make_report(), "cars": make_report(0.5)}
    for name, report in reports.items():
        report.push_to_hub("me/model", name=name)
    assert all(Report.load("me/model", name=name).results == report.results for name, report in reports.items())
    assert len(front_matter(hub.repositories["me/model"].files["README.md"].decode())["model-index"][0]["results"]) == 2


@pytest.mark.parametrize(
    "front",
    [
        "",
        "license: mit\n",
        "model-index:\nlicense: mit\n",
        "model-index: []\nlicense: mit\n",
        "model-index: [{name: x, results: []}]\nlicense: mit\n",
        "model-index:\n-\n  name: x\n  note: |\n    two\n    lines\n\nlicense: mit\n",
        "model-index:\n- name: x\n  results:\n  - source: {name: cove-lightning (n)}\n  - source: {name: other}\n",
    ],
)
def test_every_shape_of_front_matter(front):
    def results(text):
        return [each for entry in front_matter(text).get("model-index") or [] for each in entry.get("results", [])]

    once = card.with_result(f"---\n{front}---\nBody\n", "m", "n", {"value": 1}, str)
    twice = card.with_result(once, "m", "n", {"value": 2}, str)
    assert results(twice)[-1]["value"] == 2
    assert len(results(twice)) == len(results(once)) == 1 + front.count("other")
    assert front_matter(twice).get("license") == ("mit" if "mit" in front else None)
    assert twice.endswith("---\nBody\n")


@pytest.mark.parametrize(
    "text", ["---\na: [\n---\n", "---\nmodel-index: oops\n---\n", "<!-- cove-lightning:report:default:start -->\nProse"]
)
def test_a_card_that_cannot_be_edited_safely_is_left_alone(hub, text):
    hub.add("me/model", {"README.md": text.encode()})
    with pytest.raises(ValueError, match="card"):
        make_report().push_to_hub("me/model")
    assert commits(hub) == 0


def test_names_stay_text_in_the_card(hub):
    name = " ".join(HOSTILE[:6]) + ": x <!-- cove-lightning:report:default:end -->"
    for _ in range(2):
        replace(make_report(), data={"name": name}).push_to_hub("me/model")
    text = hub.repositories["me/model"].files["README.md"].decode()
    assert ModelCard(text).data.eval_results[0].dataset_name == name
    assert "<script>" not in ModelCard(text).text


def test_a_concurrent_edit_is_kept(hub):
    repository = hub.add("me/model", {"README.md": b"Old\n"})
    hub.before_commit = lambda repository: commits(hub) == 1 and repository.commit({"README.md": b"Their edit\n"})
    make_report().push_to_hub("me/model")
    assert b"Their edit" in repository.files["README.md"]
    assert b"COVE accepts" in repository.files["README.md"]
    hub.before_commit = lambda repository: repository.commit({"README.md": b"Again\n"})
    with pytest.raises(OSError, match="kept changing, and nothing was overwritten"):
        make_report(0.5).push_to_hub("me/model")
    assert repository.files == {"README.md": b"Again\n"}


def test_a_pull_request_leaves_main_alone(hub):
    repository, report = hub.add("them/model", {"README.md": b"Theirs\n"}), make_report()
    assert report.push_to_hub("them/model", create_pr=True).url.endswith("/discussions/1")
    assert repository.files == {"README.md": b"Theirs\n"}
    assert Report.load("them/model", revision="refs/pr/1").results == report.results


def test_a_dry_run_only_reads(hub):
    hub.add("me/model", {"README.md": b"Theirs\n"})
    pushes = [make_report().push_to_hub(name, dry_run=True) for name in ("me/model", "me/new")]
    assert [(push.url, b"Theirs" in push.files["README.md"]) for push in pushes] == [(None, True), (None, False)]
    assert {method for method, _, _ in hub.requests} <= {"GET", "HEAD"}


def test_failures_say_why(hub):
    with pytest.raises(OSError, match=r"did not accept the token.*HTTP 401"):
        make_report().push_to_hub("me/model", token="wrong")
    hub.before_commit = lambda repository: "drop"
    with pytest.raises(ConnectionError, match="connection broke"):
        make_report().push_to_hub("me/model")
    with pytest.raises(OSError, match=r"not a folder.*no such repository or file"):
        Report.load("me/model")
    with pytest.raises(ValueError, match="owner/name"):
        make_report().push_to_hub("model")
    with pytest.raises(ValueError, match="report's name"):
        make_report().push_to_hub("me/model", name="../up")


def test_a_verifier_comes_back_with_the_same_ranks_and_replaces_the_last(hub):
    embeddings = noisy(80)[0]
    Verifier(embeddings[:9]).push_to_hub("me/verifier")
    verifier = Verifier(embeddings[:120:3], encoder={"name": "/home/secret/model", "local": True})
    verifier.push_to_hub("me/verifier")
    trials, repository = (embeddings[120:-1], embeddings[121:]), hub.repositories["me/verifier"]
    assert torch.equal(Verifier.from_pretrained("me/verifier").rank(*trials), verifier.rank(*trials))
    assert (repository.private, sum(name.endswith(".safetensors") for name in repository.files)) == (True, 1)
    assert not any(b"secret" in content for content in repository.files.values())


def test_cove_push(hub, cove):
    make_report().save("out")
    Verifier(noisy()[0]).save_pretrained("verifier")
    assert "cove/default/report.json" in cove("push", "out", "me/model", "--dry-run").out
    assert "holds embeddings" in cove("push", "verifier", "me/model", code=2).err
    assert hub.repositories == {}
    assert cove("push", "out", "me/model", "--public").out.startswith(f"{hub.url}/me/model/commit/")
    assert "--public" in cove("push", "verifier", "me/model", "--verifier", code=2).err
    cove("push", "verifier", "me/model", "--verifier", "--public")
    assert Verifier.from_pretrained("me/model").num_calibration == 120
    assert Report.load("me/model").counts.samples == 120
