import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import small_models
import soundfile
from modules import trainer
from support import ROOT, noisy, shared_file, write_photos

from cove_lightning import COVECallback, IdentityDataModule, Report, Verifier, evaluate, load_data, load_encoder
from cove_lightning.cli.parser import parse


@pytest.mark.slow
def test_the_command_the_callback_and_evaluate_agree(cove, photos):
    assert "COVE accepts" in cove("evaluate", *photos, "--far", 0.05, "--diagnostics").out
    report, encoder, data = Report.load("cove-output"), load_encoder("model", image_size=32), load_data("photos")
    callback = COVECallback(far=0.05)
    trainer(callback).validate(encoder, IdentityDataModule("photos"), verbose=False)
    direct = evaluate(encoder.embed(data["image"]), data["identity"], sample_ids=data["sample_id"], far=0.05)
    assert report.results == callback.report.results == direct.results
    assert report.encoder == callback.report.encoder == encoder.description
    assert 0 < report.result(0.05).tar < 1
    assert Path("cove-output/report.html").read_text().count("data:image/png") > 20


@pytest.mark.slow
def test_a_second_run_ignores_the_first_ones_plots_and_the_report_tells_of_the_data(cove, photos, tmp_path):
    shutil.copy("photos/item0/0.png", "photos/item1/copy.png")
    (tmp_path / "shop").mkdir()
    for group in "ab":
        shutil.copytree("photos", f"shop/{group}")
    for _ in range(2):
        printed = cove("evaluate", *photos, "--output", "photos/out", "--draws", 2).out
        assert Report.load("photos/out").counts.identities == 30
        assert "more than one identity: 1." in printed
    assert (
        "within one group" in cove("evaluate", *photos[2:], "--data", "shop", "--identity-depth", 2, "--draws", 2).out
    )


@pytest.mark.download
def test_the_main_job_on_real_questions(cove):
    cove("evaluate", "--data", shared_file("banking77.csv"), "--max-per-identity", 4, "--far", 1e-2, "--diagnostics")
    report = Report.load("cove-output")
    assert (report.encoder["name"], report.counts.identities) == ("sentence-transformers/all-MiniLM-L6-v2", 77)
    assert 0.2 < report.result(1e-2).tar < 0.7
    assert all(preview["text"] for preview in report.previews.values())


@pytest.mark.download
def test_the_main_job_on_audio(cove, tmp_path):
    small_models.save_wav2vec2(tmp_path / "model")
    for voice in range(12):
        (tmp_path / f"clips/{voice}").mkdir(parents=True)
        for rate, seconds in ((16_000, 0.5), (44_100, 0.7)):
            tone = 0.5 * np.sin(2 * np.pi * 130 * (voice + 1) * np.arange(int(rate * seconds)) / rate)
            soundfile.write(f"clips/{voice}/{rate}.wav", np.stack([tone, tone], axis=1), rate)
    cove("evaluate", "--data", "clips", "--encoder", "model", "--far", 0.1)
    assert Report.load("cove-output").result(0.1).tar > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evalute", "not a command"),
        ("evaluate --fra 0.1", "--fra"),
        ("evaluate --far 2", "strictly between 0 and 1"),
        ("evaluate --far 1%", "--far: Expected a number"),
        ("compare --encoder a --encoder b", "--encoder A B"),
        ("evaluate --far=0.1 --far 0.2", "--far A B"),
        ("enroll --add a.npz --add=b.npz", "Give --add once"),
        ("enroll --data a.npz --data b.npz", "Give --data once"),
        ("search --gallery g --data a.npz --data b.npz", "Give --data once"),
        ("audit --verifier v --data a.npz --data b.npz", "Give --data once"),
        ("verify --verifier v --pairs a.csv --pairs b.csv", "Give --pairs once"),
        ("evaluate --draws 1000000000", "at most 100,000"),
        ("evaluate --num-calibration 50000", "at most 20,000"),
        ("evaluate --data absent", "not a file, a folder"),
        ("evaluate --data absent.npz", "absent.npz"),
        ("evaluate --config absent.yaml", "absent.yaml"),
        ("evaluate --data hub-model --split fixed", "give --calibration"),
        ("evaluate --data hub-model --split group", "at least two groups"),
        ("evaluate --data hub-model --encoder x", "Leave --encoder out"),
        ("evaluate --data hub-model --output /dev/null/out", "Cannot write"),
        ("evaluate --data hub-model --pool test", "--pool does not apply"),
        ("compare --data hub-model", "at least two"),
        ("calibrate", "--data"),
        ("verify --far 0.1", "verifier"),
        ("verify --verifier absent --far 0.1 a b", "not a folder"),
        ("push absent me/model", "not a folder"),
        ("plan --far 0", "strictly between"),
    ],
)
def test_a_mistake_gives_one_message(cove, arguments, message):
    printed = cove(*arguments.split(), code=2)
    assert (printed.out, printed.err.count("Error"), message in printed.err) == ("", 1, True), printed.err


@pytest.mark.parametrize(
    ("arguments", "warned"),
    [
        ("evaluate --draws 5 --draws=3", ["--draws is given more than once, and only the last is used: 3"]),
        ("evaluate --draws=3 --diagnostics --draws 3 --diagnostics", []),
        ("evaluate --config five.yaml --config three.yaml", []),
        ("evaluate --config five.yaml --draws 3", []),
    ],
)
def test_the_last_setting_wins_and_a_flag_that_it_overrides_is_named(arguments, warned):
    Path("five.yaml").write_text("draws: 5")
    Path("three.yaml").write_text("draws: 3")
    command, *rest = arguments.split()
    said = []
    assert parse(command, rest, said.append).planned[0].settings.draws == 3
    assert said == warned


def test_a_flag_is_the_same_under_its_alias(cove):
    said = cove("plan", "--identities", 50, "--num-calibration=300").err
    assert "Warning: --num-calibration is given more than once, and only the last is used: 300" in said


def test_plan(cove):
    printed = cove("plan", "--far", 1e-3, "--identities", 300, "--gallery-size", 10_000, "--zoo-index", 5).out
    assert all(text in printed for text in ("44", "146", "5,990", "9.9"))


@pytest.mark.slow
def test_a_config_with_runs_and_a_sweep(cove, tmp_path):
    np.savez("saved.npz", **dict(zip(("embeddings", "identities"), noisy(), strict=True)))
    (tmp_path / "config.yaml").write_text(
        "data: saved.npz\nfar: 5e-2\nnum_calibration: [10, 20]\ndraws: 4\ndevices: 1\ncohort: 0.2\nrules: all\n"
        "runs:\n- {name: a/b, published: {tar: 0.123}}\n- {name: other, score: csls, "
        "num-calibration: 12, cohort: 0.3}\n"
    )
    assert "(0.123)" in cove("evaluate", "--config", "config.yaml", "--draws", 3).out
    assert Report.load("cove-output/a-b/m20") == Report.load("cove-output/a-b/m20/report.json")
    assert (
        Report.load("cove-output/other").results
        == evaluate(*noisy(), far=0.05, num_calibration=12, draws=3, score="csls", cohort=0.3, rules="all").results
    )


@pytest.mark.parametrize(
    "path",
    sorted(set((ROOT / "configs").glob("*.yaml")) - {ROOT / "configs/lightning_cli.yaml"}),
    ids=lambda path: path.stem,
)
def test_every_config_loads(path):
    import timm

    for run in parse("evaluate", ["--config", str(path)]).planned:
        assert all(settings.draws == (100 if path.stem == "encoders" else 500) for settings in run.sweep)
        assert run.preparation.model.encoder.removeprefix("timm/") in timm.list_pretrained()


@pytest.mark.slow
def test_compare_ranks_files_and_scores(cove):
    for name, noise in (("good", 0.5), ("poor", 1.5)):
        np.savez(f"{name}.npz", **dict(zip(("embeddings", "identities"), noisy(60, noise=noise), strict=True)))
    cove("compare", "--data", "poor.npz", "good.npz", "--far", 0.05, "--draws", 10)
    (difference,) = json.loads(Path("cove-output/comparison.json").read_text())["differences"]
    assert (difference["better"], difference["low"] > 0) == ("good.npz", True)
    assert "csls" in cove("compare", "--data", "poor.npz", "--score", "cosine", "csls", "--draws", 3).out
    assert "sample ids" in cove("compare", "--data", "good.npz", "poor.npz", "--max-per-identity", 2, code=2).err
    np.savez("other.npz", **dict(zip(("embeddings", "identities"), noisy(50), strict=True)))
    assert "same samples" in cove("compare", "--data", "good.npz", "other.npz", code=2).err


@pytest.fixture
def verify(cove, photos, tmp_path):
    printed = cove("calibrate", *photos, "--gallery-size", 1000).out
    assert "must not be enrolled" in printed
    assert "The verifier needs no fixed threshold" in " ".join(printed.split())
    write_photos(tmp_path / "new", ["=1+1", "b"], seed=1)
    shutil.copy("new/b/0.png", "new/b/copy.png")
    return lambda *arguments, code=0: cove(
        "verify", "--verifier", "cove-verifier", "--far", 0.05, *arguments, code=code
    )


def test_verify_decides_a_pair_with_exit_codes(verify):
    accepted = json.loads(verify("new/b/0.png", "new/b/copy.png", "--json").out)
    assert (accepted["decision"], accepted["p_value"], accepted["hub_load"]) == ("accept", 1 / 496, 0)
    assert "reject" in verify("new/b/0.png", "new/=1+1/0.png", code=1).out
    assert "Cannot read absent.png" in verify("new/b/0.png", "absent.png", code=2).err
    assert "needs 44 calibration identities" in verify("new/b/0.png", "new/b/1.png", "--far", 1e-3, code=2).err


def test_verify_decides_a_table_and_flags_calibration_units(verify, tmp_path):
    own = "".join(f"../photos/item0/{index}.png;b/0.png\n" for index in range(3))
    (tmp_path / "new/pairs.csv").write_text(f"Probe;Reference;ID;score\n=1+1/0.png;=1+1/1.png;007;9\n{own}")
    assert (
        "identical to a calibration sample" in verify("--pairs", "new/pairs.csv", "--output", "decided.csv", code=3).err
    )
    first, *others = csv.DictReader(Path("decided.csv").read_text("utf-8-sig").splitlines())
    embeddings = load_encoder("model", image_size=32).embed(["new/=1+1/0.png", "new/=1+1/1.png"])
    assert (first["probe"], float(first["p_value"])) == (
        "'=1+1/0.png",
        Verifier.from_pretrained("cove-verifier").p_value(*embeddings.chunk(2)).item(),
    )
    assert (first["id"], first["input_score"]) == ("007", "9")
    assert "True" in [row["calibration_unit"] for row in others]


def test_verify_refuses_another_encoder_and_finds_a_moved_one(verify, tmp_path):
    small_models.save_timm(tmp_path / "another", "test_resnet", zero_init_last=False)
    pair = "new/b/0.png", "new/b/copy.png"
    message = verify(*pair, "--encoder", "another", code=2).err
    assert all(str(tmp_path / name) in message for name in ("model", "another"))
    (tmp_path / "model").rename("moved")
    assert "Say where it is now" in verify(*pair, code=2).err
    verify(*pair, "--encoder", "moved")


@pytest.mark.filterwarnings("ignore:This threshold depends on")
def test_a_fixed_threshold_or_the_identities_that_it_takes(verify):
    expected = Verifier.from_pretrained("cove-verifier").cosine_threshold(far=0.2)
    assert 0 <= float(verify("--threshold", "--far", 0.2).out) - expected < 1e-6
    assert "needs 1,998 calibration identities" in verify("--threshold", "--far", 1e-3, code=2).err


def test_calibrate_holds_identities_back_and_takes_a_cohort(cove):
    cove("calibrate", "--data", "hub-model", "--max-identities", 100, "--hold-back", 0.3, "--score", "snorm")
    roles = [
        row["role"] for row in csv.DictReader(Path("cove-verifier/identities.csv").read_text("utf-8-sig").splitlines())
    ]
    assert [roles.count(role) for role in ("held back", "cohort", "calibration")] == [30, 20, 50]
    assert Verifier.from_pretrained("cove-verifier").num_calibration == 50
    Verifier(noisy()[0]).save_pretrained("cove-verifier")
    assert not Path("cove-verifier/identities.csv").exists()


def test_verifying_texts_guards_against_what_only_looks_like_a_match(cove, tmp_path):
    small_models.save_bert(tmp_path / "model")
    (tmp_path / "texts.csv").write_text("text,identity\n" + "".join(f"{each},{each}\n" for each in "abcdefghij"))
    cove("calibrate", "--data", "texts.csv", "--encoder", "model")
    verify = "verify", "--verifier", "cove-verifier", "--far", 0.1
    printed = cove(*verify, "--json", "бета", "гиря", code=1, warns="share one embedding: 2 ('бета', 'гиря')")
    assert json.loads(printed.out)["reason"] == "the probe has no token that the encoder knows"
    assert "Warning" not in cove(*verify, "Lost  card", "lost card").err
    (tmp_path / "a.txt").write_text("lost card")
    assert "--text-files" in cove(*verify, "a.txt", "a.txt", code=2).err
    assert "accept" in cove(*verify, "a.txt", "a.txt", "--text-files").out
    assert "Give the folder" in cove(*verify, "--verifier", "cove-verifier/verifier.json", "x", "y", code=2).err


def test_the_default_output_fits_a_screen_and_a_flag_adds_the_compared_rules(cove):
    embeddings, identities = noisy(200)
    np.savez("rows.npz", embeddings=embeddings, identities=identities)
    brief, detailed = (cove("evaluate", "--data", "rows.npz", "--draws", 5, *more).out for more in ([], ["--details"]))
    assert len(brief.splitlines()) <= 24
    for printed in (brief, detailed):
        assert "COVE accepts" in printed
        assert "95% interval" in printed
        assert "What would help" in printed
    assert "oracle" not in brief
    assert "oracle" in detailed
