import json
from pathlib import Path

import kaldi_native_io
import numpy as np
import pytest
import torch
from support import NOISY, noisy

from cove_lightning import (
    Gallery,
    Report,
    Verifier,
    evaluate,
    load_data,
    load_embeddings,
    load_encoder,
    split_by_identity,
)
from cove_lightning.core.scoring import exact
from cove_lightning.storage import npz

EMBEDDINGS = noisy()[0].numpy()
NAMES = [f"zoë{each:02}" for each in noisy()[1].tolist()]
KEYS = [f"utt{row}" for row in range(120)]
FLAGS = ["--far", 0.05, "--num-calibration", 20, "--draws", 5]


def write_kaldi(form="ark,scp", writer=kaldi_native_io.FloatVectorWriter, dtype=np.float32):
    with writer(f"{form}:x.ark,x.scp") as archive:
        for key, vector in zip(KEYS, EMBEDDINGS, strict=True):
            archive.write(key, vector.astype(dtype))
    lines = [f"{key}\t{name}\r\n" for key, name in zip(KEYS, NAMES, strict=True)]
    Path("utt2spk").write_text("".join(lines[::-1]) + "other speaker\n", encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\n".join(NAMES)),
        ("labels", "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n"),
        ("labels.txt", "\n".join(["Identity", *NAMES])),
        ("labels.csv", "\n".join(["file;identity", *map(";".join, zip(KEYS, NAMES, strict=True))])),
        ("labels.npy", None),
    ],
    ids=["lines", "windows", "header", "table", "array"],
)
def test_an_npy_file_takes_its_labels_from_another(name, content):
    np.save("x.npy", EMBEDDINGS)
    np.save(name, NAMES) if content is None else Path(name).write_bytes(content.encode())
    saved = load_embeddings("x.npy", labels=name)
    assert (saved["embeddings"].tolist(), saved["identities"]) == (EMBEDDINGS.tolist(), NAMES)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["label", *NAMES], "120 embeddings, but .* has 121 labels"),
        (list(map(" ".join, zip(KEYS, NAMES, strict=True))), "several columns"),
        (None, "no identities.*`labels`"),
    ],
)
def test_labels_that_do_not_fit_are_refused(lines, message):
    np.save("x.npy", EMBEDDINGS)
    Path("labels.txt").write_text("\n".join(lines or ()), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        load_embeddings("x.npy", labels=lines and "labels.txt")


@pytest.mark.parametrize("name", ["x.ark", "x.scp"])
@pytest.mark.parametrize("form", [(), ("ark,t,scp",), ("ark,scp", kaldi_native_io.DoubleVectorWriter, np.float64)])
def test_kaldis_files(name, form):
    write_kaldi(*form)
    saved = load_embeddings(name)
    assert (saved["identities"], saved["sample_ids"]) == (NAMES, KEYS)
    assert saved["embeddings"] == pytest.approx(EMBEDDINGS, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "read", "message"),
    [
        ("x.ark", lambda content: content[:-9], "x.ark", "cut short"),
        ("x.ark", lambda content: content[:-9], "x.scp", "line 120: cannot read"),
        ("x.ark", lambda content: b"plain words\n", "x.ark", "damaged"),
        ("x.ark", lambda content: content * 2, "x.ark", "'utt0' twice"),
        ("x.scp", lambda content: b"utt0 touch ran |\n", "x.scp", "is a command"),
        ("x.scp", lambda content: b"utt0 -\n", "x.scp", "no file -"),
        ("utt2spk", lambda content: content.replace(b"utt7\t", b"u\t"), "x.ark", "lacks: 1, such as 'utt7'"),
        ("utt2spk", lambda content: b"ann utt0 utt1\n", "x.ark", "not spk2utt"),
    ],
)
def test_faults_in_kaldis_files_are_named_and_no_command_is_run(name, change, read, message):
    write_kaldi()
    Path(name).write_bytes(change(Path(name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_embeddings(read)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["x.ark", "x.scp"])
@pytest.mark.parametrize("form", ["ark,scp", "ark,t,scp"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_matrix_is_a_vector_if_it_has_one_row(capfd, name, form, rows):
    write_kaldi()
    with kaldi_native_io.FloatMatrixWriter(f"{form}:x.ark,x.scp") as archive:
        for key, vector in zip(KEYS, EMBEDDINGS, strict=True):
            archive.write(key, np.tile(vector, (rows, 1)))
    if rows == 1:
        assert load_embeddings(name)["embeddings"] == pytest.approx(EMBEDDINGS, rel=1e-5)
    else:
        with pytest.raises(ValueError, match="matrix of 2 rows for 'utt0'"):
            load_embeddings(name)
    assert not capfd.readouterr().err


def test_the_paths_of_an_scp_start_from_its_own_folder_too():
    write_kaldi()
    Path("new").mkdir()
    Path("x.scp").replace("new/x.scp")
    Path("x.ark").replace("elsewhere.ark")
    with pytest.raises(ValueError, match=r"there is no file x\.ark"):
        load_embeddings("new/x.scp", labels="utt2spk")
    Path("elsewhere.ark").replace("new/x.ark")
    assert np.array_equal(load_embeddings("new/x.scp", labels="utt2spk")["embeddings"], EMBEDDINGS)


@pytest.mark.parametrize(
    "write",
    [
        lambda: Path("x.npz").touch(),
        lambda: np.savez("x.npz"),
        lambda: np.savez("x.npz", embeddings=[], identities=[]),
        lambda: np.savez("x.npz", embeddings=np.zeros((0, 8)), identities=[]),
        lambda: np.savez("x.npz", embeddings=np.zeros((2, 0)), identities=[1, 2]),
    ],
)
def test_an_empty_file_is_called_that(cove, write):
    write()
    for command in ("evaluate", "calibrate", "enroll"):
        assert " is empty" in cove(command, "--data", "x.npz", code=2).err


def test_saved_embeddings_are_cut_as_any_data_is():
    np.savez("x.npz", embeddings=EMBEDDINGS, identities=NAMES, sample_ids=KEYS, cove_encoder='{"name": "mine"}')
    shares = {"train": 0.25, "calibration": 0.75}
    parts = split_by_identity(load_embeddings("x.npz"), shares, seed=3)
    for name, expected in split_by_identity(range(120), shares, identities=NAMES, seed=3).items():
        rows = list(expected)
        assert np.array_equal(parts[name]["embeddings"], EMBEDDINGS[rows])
        assert parts[name]["identities"] == [NAMES[row] for row in rows]
        assert parts[name]["sample_ids"] == [KEYS[row] for row in rows]
        assert parts[name].encoder == {"name": "mine"}
    with pytest.raises(ValueError, match="no identities, only embeddings"):
        split_by_identity({"embeddings": EMBEDDINGS}, shares)


def test_python_and_the_command_read_alike(cove):
    write_kaldi()
    Path("utt2spk").rename("speakers")
    reading = ["--data", "x.scp", "--labels", "speakers", "--ignore-identities", NAMES[0], "--max-per-identity", 2]
    cove("embed", *reading)
    saved = load_embeddings("x.scp", labels="speakers", ignore_identities=NAMES[0], max_per_identity=2)
    cove("evaluate", "--data", "cove-embeddings.npz", *FLAGS)
    report = Report.load("cove-output")
    assert (report.results, report.counts.samples) == (evaluate(**saved, **NOISY, draws=5).results, 78)


def test_cove_embed_keeps_the_labels_and_the_encoder(photos, cove):
    rows = [
        f"photos/item{item}/{at}.png,{item},{('gallery', 'query')[at > 0]},c{at},g{item % 2}"
        for item in range(30)
        for at in range(3)
    ]
    Path("all.csv").write_text("\n".join(["path,identity,role,camera,group", *rows]))
    cove("embed", *photos, "--data", "all.csv", "--side-column", "role", "--session-column", "camera")
    saved, encoder = load_embeddings("cove-embeddings.npz"), load_encoder("model", image_size=32)
    dataset = load_data("all.csv", side_column="role", session_column="camera")
    for name, header in {"identities": "identity", "sides": "side", "sessions": "session", "groups": "group"}.items():
        assert saved[name] == list(dataset[header])
    assert saved["embeddings"] == pytest.approx(encoder.embed(saved["sample_ids"]).numpy(), abs=1e-4)
    cove("calibrate", "--data", "cove-embeddings.npz")
    Verifier.from_pretrained("cove-verifier").check_encoder(encoder)
    assert "hold probes" in cove("enroll", "--data", "cove-embeddings.npz", code=2).err

    cove("embed", *photos, "--output", "photos.npz")
    cove("enroll", "--data", "photos.npz", "--fpir", 0.3)
    Gallery.from_pretrained("cove-gallery").check_encoder(encoder)
    with np.load("photos.npz") as arrays:
        other = np.array(json.dumps(saved.encoder | {"weights": "other"}))
        np.savez("other.npz", **dict(arrays) | {npz.ENCODER: other})
    for command in (
        "search --gallery cove-gallery --data",
        "enroll --add",
        "audit --verifier cove-verifier --far 0.1 --data",
        "evaluate --data photos.npz --split fixed --calibration",
    ):
        assert "it has weights other" in cove(*command.split(), "other.npz", code=2).err
    assert "would overwrite" in cove("embed", "--data", "photos.npz", "--output", "./photos.npz", code=2).err


@pytest.mark.parametrize("width", [1, 2, 3, 16, 512])
def test_rounded_rows_are_saved_so_that_they_round_to_themselves(width):
    random = torch.Generator().manual_seed(width)
    vectors = exact.quantise(torch.randn(3000, width, generator=random) ** 7 * (torch.arange(3000) > 0)[:, None])
    assert torch.equal(exact.quantise(torch.from_numpy(exact.unit_vectors(vectors))), vectors)


def test_saving_replaces_only_our_own_file(cove):
    np.savez("mine.npz", embeddings=np.eye(3), identities=[0, 0, 1], notes=[7])
    np.savez("other.npz", embeddings=np.eye(2), identities=[0, 1])
    assert "not written by COVE" in cove("embed", "--data", "other.npz", "--output", "mine.npz", code=2).err
    assert np.load("mine.npz")["notes"] == 7
    for name in ("mine.npz", "other.npz"):
        load_embeddings(name).save("ours.npz")
    assert load_embeddings("ours.npz")["identities"] == ["0", "1"]
