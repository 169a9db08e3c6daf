"""What users stored with a release opens whole. record_release.py wrote these files."""

import csv
import json
import shutil
from contextlib import nullcontext
from hashlib import sha256
from importlib.metadata import version
from inspect import signature
from math import comb
from pathlib import Path

import numpy as np
import pytest
import record_release as recording
import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from modules import Passthrough, trainer
from record_release import read_json, read_rows

from cove_lightning import (
    COVEFAR,
    Comparison,
    Encoder,
    Gallery,
    GuaranteeWarning,
    Matching,
    Report,
    Verifier,
    evaluate,
    load_embeddings,
    load_encoder,
)
from cove_lightning.core.encoder_match import same_fingerprint

CALIBRATED = ["text", "image", "timm"]
every_release = pytest.mark.parametrize("release", recording.releases(), ids=lambda path: path.name, indirect=True)


@pytest.fixture
def release(request, tmp_path):
    """A copy, so that no code under test can change the record."""
    return shutil.copytree(request.param, tmp_path / "release")


def stored_with(pattern):
    """Runs a test on a copy of each file or folder of any release that matches a pattern, as `path` in `release`."""
    found = [(release, path.relative_to(release)) for release in recording.releases() for path in release.glob(pattern)]
    assert found, pattern
    found.sort()
    names = [f"{release.name}/{path}" for release, path in found]
    return pytest.mark.parametrize(("release", "path"), found, ids=names, indirect=["release"])


def known_part(found, stored):
    """`found` without the keys that were added since `stored` was written."""
    if isinstance(found, dict) and isinstance(stored, dict):
        return {key: known_part(found[key], stored[key]) for key in stored if key in found}
    if isinstance(found, list) and isinstance(stored, list) and len(found) == len(stored):
        return list(map(known_part, found, stored))
    return found


def assert_holds(found, stored):
    assert known_part(found, stored) == stored


@stored_with("**/report.json")
@pytest.mark.slow
def test_a_report_opens_whole_and_saves_again(release, path):
    stored, report = read_json(release / path), Report.load(release / path.parent)
    assert_holds(report.to_dict(), stored)
    for row in stored["results"]:
        assert report.result(row["far"], row["rule"]).tar == row["tar"]
    assert_holds(read_json(report.save("again") / "report.json"), stored)
    assert f"{report.results[0].tar:.4f}" in Path("again/report.md").read_text()


@stored_with("**/comparison.json")
@pytest.mark.slow
def test_a_comparison_keeps_its_format_and_its_reports_open(release, path):
    stored = read_json(release / path)
    assert_holds(read_json(Comparison.load(release / path.parent).save("loaded") / "comparison.json"), stored)
    for report in stored["reports"].values():
        Path("one.json").write_text(json.dumps(report))
        assert_holds(Report.load("one.json").to_dict(), report)
    compare = recording.COMPARISONS[path.parent.name]
    written = read_json(compare(read_rows(release)).save("again") / "comparison.json")
    assert set(stored) <= set(written)
    assert list(written["reports"]) == list(stored["reports"])
    assert written["coverage"] == stored["coverage"]
    for new, old in zip(written["differences"], stored["differences"], strict=True):
        assert known_part(new, old) == pytest.approx(old)


@stored_with("verifiers/*")
def test_a_verifier_gives_the_same_evidence(release, path):
    folder, rows = release / path, read_rows(release)
    verifier = Verifier.from_pretrained(folder)
    assert verifier.score == read_json(folder / "verifier.json")["score"]
    for each in (verifier, Verifier.from_pretrained(verifier.save_pretrained("again"))):
        assert recording.evidence(each, rows, grouped=path.name == "groups") == read_json(folder / "evidence.json")


@stored_with("galleries/*")
def test_a_gallery_gives_the_same_answers_before_and_after_a_change(release, path):
    again = Gallery.from_pretrained(release / path).save_pretrained("again")
    for folder in (release / path, again):
        gallery = Gallery.from_pretrained(folder)
        unchecked = gallery.score != "cosine" and "cohort_identities" not in read_json(release / path / "gallery.json")
        with pytest.warns(UserWarning, match="without the names of its cohort") if unchecked else nullcontext():
            found = recording.answers(gallery, read_rows(release))
        assert found == read_json(release / path / "answers.json")


@stored_with("*/embedded.npz")
def test_saved_embeddings_open_whole_and_find_the_same_matches(release, path, cove):
    saved, folder = load_embeddings(release / path), release / path.parent
    with np.load(release / path) as stored:
        assert saved.encoder == json.loads(str(stored["cove_encoder"]))
        for name in ("embeddings", "identities", "sample_ids"):
            np.testing.assert_array_equal(saved[name], stored[name])
    cove(*recording.search_arguments(folder), "--output", "matches.csv", warns="cut at the model")
    with (folder / "matches.csv").open() as then, Path("matches.csv").open() as now:
        assert_holds(list(csv.DictReader(now)), list(csv.DictReader(then)))


def read_table(path):
    with Path(path).open(encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


@stored_with("matchings/*/matching.json")
@pytest.mark.slow
def test_a_matching_job_keeps_its_proposals_sample_and_answers(release, path, cove):
    job, stored = release / path.parent, read_json(release / path)
    matching = Matching.from_pretrained(job)
    assert (matching.fdr, matching.confidence) == (stored["fdr"], stored["confidence"])
    assert matching.proposals.tolist() == stored["proposals"]
    assert matching.to_review.tolist() == [stored["proposals"][place] for place in stored["sample"]]
    assert read_json(matching.save_pretrained("again") / "matching.json") == stored
    before = read_table(job / "matches.csv")
    groups_before = read_table(job / "groups.csv") if len(stored["rows"]) == 1 else None
    cove("match", "--output", job, "--answers", job / "answers.csv")
    after = read_table(job / "matches.csv")
    # The rule may cut the list earlier than that release's did, and keeps every confirmed pair.
    assert [row for row in before if row in after] == after
    assert all(row in after for row in before if row["confirmed"] == "yes")
    assert len(after) > 0.95 * len(before)
    if len(stored["rows"]) == 1 and stored["format_version"] > 1:
        assert read_table(job / "groups.csv") == groups_before
    elif len(stored["rows"]) == 1:
        groups = {row["id"]: row["group"] for row in read_table(job / "groups.csv")}
        confirmed = [(row["first_id"], row["second_id"]) for row in after if row["confirmed"] == "yes"]
        assert all(groups[one] == groups[other] for one, other in confirmed)
        assert len(set(groups.values())) == len(groups) - len(confirmed)


@stored_with("remembered/cove/val.npz")
def test_the_embeddings_that_the_callback_saved_give_its_figures(release, path):
    stored = Report.load(release / "remembered" / "whole.ckpt")
    assert evaluate(**load_embeddings(release / path), far=0.1, draws=2).result(0.1).tar == stored.result(0.1).tar


@stored_with("prompts")
def test_a_saved_encoder_keeps_a_prompt_for_each_side(release, path):
    encoder, stored = load_encoder(release / path / "encoder"), read_json(release / path / "embeddings.json")
    for side in recording.SIDES:
        np.testing.assert_allclose(encoder.embed(stored["texts"], side=side), stored[side], atol=1e-3)


@stored_with("shaped/*")
def test_a_saved_encoder_of_images_that_are_not_square_keeps_its_embeddings(release, path):
    embeddings = load_encoder(release / path / "encoder").embed(recording.images())
    np.testing.assert_allclose(embeddings, read_json(release / path / "embeddings.json"), atol=1e-3)


@every_release
@pytest.mark.parametrize("kind", CALIBRATED)
def test_a_saved_encoder_keeps_its_options_and_embeddings(release, kind):
    encoder = load_encoder(release / kind / "encoder")
    stored = read_json(release / kind / "verifier" / "verifier.json")["encoder"]
    exact = stored.keys() - {"name", "library_version", "fingerprint"}
    assert_holds(encoder.description, {key: stored[key] for key in exact})
    if "fingerprint" in stored:
        # Other versions of the libraries round a resized image otherwise, which moves the sketches alone.
        then, now = stored["fingerprint"], encoder.description["fingerprint"]
        assert now["tolerance"] == then["tolerance"]
        assert same_fingerprint(then, now)
    with pytest.warns(UserWarning, match="cut at the model") if kind == "text" else nullcontext():
        embeddings = encoder.embed(recording.encoder_samples(encoder))
    np.testing.assert_allclose(embeddings, read_json(release / kind / "embeddings.json"), atol=1e-3)


@every_release
@pytest.mark.parametrize("kind", CALIBRATED)
def test_a_calibrated_verifier_keeps_its_decisions(release, kind, cove):
    folder = release / kind
    verifier = Verifier.from_pretrained(folder / "verifier")
    assert_holds(verifier.encoder, read_json(folder / "verifier" / "verifier.json")["encoder"])
    with (folder / "verifier" / "identities.csv").open(encoding="utf-8-sig") as stream:
        calibrating = {row["identity"] for row in csv.DictReader(stream) if row["role"] == "calibration"}
    assert verifier.num_calibration == len(calibrating)

    switched = "to decoding 1" if kind != "text" and "decoding" not in verifier.encoder else None
    printed = cove(*recording.verify_arguments(folder), "--pairs", folder / "pairs.csv", code=1, warns=switched)
    stored = read_json(folder / "decisions.json")
    assert {row["decision"] for row in stored} == {"accept", "reject"}
    # Another processor may round an embedding otherwise, and move a pair past its nearest neighbours.
    slack = {"score": 1e-3, "hub_load": 2, "p_value": 5 / comb(verifier.num_calibration + 2, 2)}
    for line, old in zip(printed.out.splitlines(), stored, strict=True):
        new = json.loads(line)
        assert set(read_json(release / "interface.json")["verify_columns"]) <= set(new)
        assert known_part(new, old) == old | {key: pytest.approx(old[key], abs=most) for key, most in slack.items()}


@every_release
def test_a_pair_may_follow_the_far(release, cove):
    # A flag that came to take several values would swallow these.
    pair = read_json(release / "text" / "decisions.json")[0]
    printed = cove(*recording.verify_arguments(release / "text"), pair["probe"], pair["reference"])
    assert json.loads(printed.out)["decision"] == pair["decision"] == "accept"


def cache_folder_name(folder):
    """What format 1 calls this encoder's cache under the installed libraries, whose versions are part of the name."""
    described = read_json(folder / "verifier" / "verifier.json")["encoder"]
    apart = ("name", "local", "revision", "fingerprint", "decoding", "loading")
    deciding = {key: value for key, value in described.items() if key not in apart}
    deciding["library_version"] = version("transformers")
    configuration = transformers.AutoModel.from_pretrained(folder / "encoder").config.to_json_string()
    key = json.dumps([deciding, configuration, [version("tokenizers")]], sort_keys=True)
    return f"v1-{sha256(key.encode()).hexdigest()[:24]}"


def move_cache(stored, name):
    """Makes a cache as its release would have written it under another name, which each part's checksum covers."""
    for path in stored.rename(stored.with_name(name)).iterdir():
        with safetensors.safe_open(path, "pt") as part:
            metadata, embeddings = part.metadata(), part.get_tensor("embeddings").clone()
        if "checksum" in metadata:
            header = json.dumps([name, metadata["hashes"], metadata["fingerprint"]])
            checksum = sha256(header.encode() + embeddings.numpy().tobytes()).hexdigest()[:24]
            path.unlink()
            moved = path.with_stem(checksum)
            safetensors.torch.save_file({"embeddings": embeddings}, moved, metadata | {"checksum": checksum})


@every_release
def test_a_cache_serves_so_that_nothing_is_embedded(release, cove, monkeypatch):
    folder = release / "text"
    (stored,) = (folder / "cache").iterdir()
    name = cache_folder_name(folder)
    if all(version(library) == then for library, then in read_json(folder / "libraries.json").items()):
        assert name == stored.name
    else:
        move_cache(stored, name)
    monkeypatch.setattr(Encoder, "forward", lambda *_: pytest.fail("A text was embedded again."))
    before = set((folder / "cache").rglob("*.safetensors"))

    places = ["--data", folder / "texts.csv", "--encoder", folder / "encoder", "--cache-dir", folder / "cache"]
    cove("calibrate", *places, "--hold-back", 0.2, "--num-workers", 0, "--output", "again")
    assert set((folder / "cache").rglob("*.safetensors")) == before
    probes, references = np.random.default_rng(0).normal(size=(2, 200, 16))
    old, new = (Verifier.from_pretrained(each).rank(probes, references) for each in (folder / "verifier", "again"))
    assert new.tolist() == old.tolist()
    with (folder / "verifier" / "identities.csv").open() as then, Path("again/identities.csv").open() as now:
        assert_holds(list(csv.DictReader(now)), list(csv.DictReader(then)))


@every_release
def test_a_trainer_resumes_with_the_reports_of_a_checkpoint(release):
    path, callbacks, restored = release / "callback.ckpt", recording.checkpoint_callbacks(), {}

    def note_reports(*_):
        for callback in callbacks:
            restored[callback.state_key] = {key: report.to_dict() for key, report in callback.reports.items()}

    running = trainer(
        *callbacks,
        LambdaCallback(on_train_start=note_reports),
        max_epochs=2,
        limit_train_batches=1,
        enable_checkpointing=False,
    )
    batches = recording.as_loader(read_rows(release))
    safely = {"weights_only": True} if "weights_only" in signature(running.fit).parameters else {}  # Lightning 2.6
    running.fit(Passthrough(), batches, batches, ckpt_path=path, **safely)

    states = torch.load(path, weights_only=True)["callbacks"]
    stored = {key: {name: json.loads(text) for name, text in each["reports"].items()} for key, each in states.items()}
    assert len(stored) == len(callbacks)
    assert_holds(restored, stored)
    for callback in callbacks:
        (earlier,) = stored[callback.state_key].values()
        assert callback.report.checkpoint == "weights at step 2"
        assert callback.report.results[0].tar == earlier["results"][0]["tar"]


@every_release
def test_a_metric_takes_its_state_back_and_goes_on(release):
    rows, stored, metric = read_rows(release), read_json(release / "metric.json"), COVEFAR(**recording.METRIC)
    metric.persistent(True)
    metric.load_state_dict(torch.load(release / "metric.pt", weights_only=True))
    # torchmetrics counts calls of update, and a loaded state has had none.
    with pytest.warns(UserWarning, match="was called before the ``update`` method"):
        assert metric.compute().item() == stored["stored rows"]
    recording.update(metric, rows, recording.ROWS_IN_METRIC, len(rows["identities"]))
    assert metric.compute().item() == stored["all rows"] != stored["stored rows"]
    assert {group.group for group in metric.report().groups} == set(rows["groups"])


@stored_with("remembered/*.ckpt")
def test_a_checkpoint_still_knows_who_trained_it(release, path):
    encoder, vectors = load_encoder(release / "text" / "encoder", checkpoint=release / path), torch.eye(30)
    with pytest.raises(ValueError, match="30 trained the encoder"):
        Verifier.from_samples(vectors, recording.named("trained"), encoder=encoder)
    assert Verifier.from_samples(vectors, recording.named("validated"), encoder=encoder).overlap.validated == 30
    assert "salt" not in json.dumps(encoder.description)


@stored_with("remembered/overlapping")
def test_a_verifier_and_a_gallery_keep_their_overlap_and_say_so(release, path, hub):
    for kind in (Verifier, Gallery):
        with pytest.warns(GuaranteeWarning, match="trained its encoder"):
            loaded = kind.from_pretrained(release / path)
        assert (loaded.overlap.checked, loaded.overlap.trained, loaded.overlap.validated) == (30, 5, 3)
        pushed = loaded.push_to_hub(f"me/{kind.__name__}").files
        assert b"does not hold" in pushed["README.md"]
        assert not [name for name, content in pushed.items() if b"salt" in content]


@stored_with("remembered/apart")
def test_a_verifier_and_a_gallery_of_new_identities_still_know_who_trained_the_encoder(release, path):
    for kind in (Verifier, Gallery):
        overlap = kind.from_pretrained(release / path).overlap
        assert (overlap.checked, bool(overlap)) == (30, False)
    if any(release.glob("remembered/*.key")):  # a gallery of 0.3 holds its own key, and must need no checkpoint
        load_encoder(release / "text" / "encoder", checkpoint=release / "remembered" / "whole.ckpt")
    with pytest.raises(ValueError, match="1 trained the encoder"):
        Gallery.from_pretrained(release / path).add(torch.ones(1, 16), ["trained 9"])
