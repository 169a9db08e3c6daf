"""Each loader, through the real `datasets` library, on small repositories with the mirrors' names and columns."""

import gzip
import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import small_models
from mirrors import identities, parquet, photo, serve
from scipy.io import loadmat, savemat
from support import shared_file

from cove_lightning import Report, load_benchmark, load_data
from cove_lightning.data.benchmarks.archives import read_archive
from cove_lightning.data.benchmarks.catalogue import BENCHMARKS
from cove_lightning.data.choices import Choices
from cove_lightning.data.reading import read_source

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This copy of")]


@pytest.mark.parametrize(("name", "cut"), [("cub", 100), ("cars", 98)])
def test_splits_are_merged_and_cut_by_identity_at_the_pinned_revision(hub, name, cut):
    labels = {"label": [0, cut - 1, cut]}
    serve(hub, name, train=labels, test=labels, contrast=labels)
    pools = load_benchmark(name, check_counts=False)
    assert identities(pools) == [{"0", str(cut - 1)}, {str(cut)}]
    assert (pools.num_rows, pools["test"].column_names, pools["test"][0]["image"].size) == (
        {"calibration": 4, "test": 2},
        ["image", "identity"],
        (4, 4),
    )
    assert pools["test"].info.license == BENCHMARKS[name].terms
    assert not any("contrast" in path for path in hub.paths("GET"))
    with pytest.raises(ValueError, match="has 6 rows, not 1"):
        load_benchmark(name)


@pytest.mark.parametrize("kind", [int, str])
def test_sop_keeps_large_ids_and_its_groups(hub, kind):
    train = {"item_id": [kind(111085122871), kind(111085122872)], "category": ["bicycle", "mug"]}
    serve(hub, "sop", train=train, test={"item_id": [kind(5)], "category": ["mug"]})
    pools = load_benchmark("sop", check_counts=False)
    assert identities(pools) == [{"111085122871", "111085122872"}, {"5"}]
    assert list(pools["calibration"]["group"]) == ["bicycle", "mug"]


@pytest.mark.long
def test_inshop_on_all_its_ids(hub):
    items = gzip.decompress(shared_file("inshop_item_ids.txt.gz").read_bytes()).decode().split()
    serve(hub, "inshop", data={"item_ID": items, "category2": [item.split("_")[1] for item in items]})
    calibration, test = identities(load_benchmark("inshop"))
    assert (len(calibration | test), calibration & test, "id_00000080" in calibration | test) == (7980, set(), True)
    assert list(map(len, identities(load_benchmark("inshop", paper_identities=True)))) == [4081, 3998]


@pytest.mark.long
def test_the_seeded_pools_are_the_papers(hub):
    serve(hub, "imagenet", validation={"label": list(range(1000)) * 50}, train={"label": [0]})
    calibration, test = identities(load_benchmark("imagenet"))
    assert (len(calibration), len(test), calibration >= {"198", "816", "5", "139", "563"}) == (500, 500, True)
    assert not any("train-" in path for path in hub.paths("GET"))
    files = {
        f"data/{split}-0.parquet": parquet(label=list(np.arange(rows) % 3103))
        for split, rows in (("train", 20_191), ("test", 6_206))
    }
    hub.add(BENCHMARKS["landmarks"].repository, files)
    calibration, test = identities(load_benchmark("landmarks"))
    assert (len(calibration), len(test), calibration >= {"1290", "780", "91", "613", "545"}) == (1551, 1552, True)


def test_a_changed_or_gated_mirror_says_what_differs(hub):
    serve(hub, "cub", train={"species": [0]}, test={"species": [0]})
    with pytest.raises(ValueError, match=r"should have the columns.*label.*species"):
        load_benchmark("cub")
    serve(hub, "sop", **{split: {"item_id": [1], "category": ["mug"]} for split in ("train", "test")})
    with pytest.raises(ValueError, match="share 1 identity"):
        load_benchmark("sop", check_counts=False)
    serve(hub, "imagenet", gated=True, validation={"label": [0]})
    with pytest.raises(ValueError, match=r"gated\. Accept its terms.*hf auth login"):
        load_benchmark("imagenet")


def test_the_real_cub_annotations_add_up():
    pools = load_benchmark("cub", archive=shared_file("annotations/cub"))
    assert (list(pools.num_rows.values()), list(map(len, identities(pools)))) == ([5864, 5924], [100, 100])
    assert pools["test"].features["label"].names[100] == "101.White_Pelican"


def test_the_real_cars_annotations_need_the_test_file_with_labels(tmp_path):
    shutil.copytree(shared_file("annotations/cars"), tmp_path / "devkit", copy_function=shutil.copyfile)
    with pytest.raises(ValueError, match=r"has no classes.*Get cars_test_annos_withlabels\.mat"):
        load_benchmark("cars", archive=tmp_path)
    names = loadmat(tmp_path / "devkit/cars_test_annos.mat", squeeze_me=True)["annotations"]["fname"]
    labelled = np.array([(name, 196) for name in names], dtype=[("fname", object), ("class", object)])
    savemat(tmp_path / "cars_test_annos_withlabels.mat", {"annotations": labelled})
    pools = load_benchmark("cars", archive=tmp_path, check_counts=False)
    undecoded = pools.cast_column("image", datasets.Image(decode=False))
    paths = {image["path"] for pool in undecoded.values() for image in pool["image"]}
    assert (len(paths), list(map(len, identities(pools)))) == (8144 + 8041, [98, 98])
    assert pools["test"].features["label"].names[0] == "AM General Hummer SUV 2000"


SOP_HEADER = "image_id class_id super_class_id path\n"
ARCHIVES = {
    "sop": (
        {
            "Ebay_train.txt": f"{SOP_HEADER}1 1 1 mug_final/11_0.JPG\n2 2 1 mug_final/12_0.JPG\n",
            "Ebay_test.txt": f"{SOP_HEADER}3 3 1 mug_final/13_0.JPG\n",
        },
        ["mug_final/11_0.JPG", "mug_final/12_0.JPG", "mug_final/13_0.JPG"],
        {"1", "2", "3"},
    ),
    "inshop": (
        {
            "Eval/list_eval_partition.txt": "1\r\nimage_name item_id evaluation_status\r\n"
            "img/WOMEN/Dresses/id_00000002/02_1_front.jpg    id_00000002 train\r\n"
        },
        ["Img/img/WOMEN/Dresses/id_00000002/02_1_front.jpg"],
        {"id_00000002"},
    ),
    "imagenet": ({}, ["val/n02/a.JPEG", "val/n01/b.JPEG"], {"0", "1"}),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_official_archives(tmp_path, name):
    listings, images, expected = ARCHIVES[name]
    for path, content in (
        {path: text.encode() for path, text in listings.items()} | dict.fromkeys(images, photo(0)["bytes"])
    ).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    data = load_data(name, archive=str(tmp_path), check_counts=False)
    assert (set(data["identity"]), [image.size for image in data["image"]]) == (expected, [(4, 4)] * len(images))


def test_official_splits_have_class_names_and_follow_cache_dir_and_token(hub, tmp_path, monkeypatch):
    names = [f"bird {number}" for number in range(200)]
    rows = datasets.Dataset.from_dict(
        {"image": [photo(0), photo(1)], "label": [99, 100]},
        datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names)),
    )
    rows.to_parquet(tmp_path / "rows.parquet")
    files = {f"data/{split}-0.parquet": (tmp_path / "rows.parquet").read_bytes() for split in ("train", "test")}
    hub.add(BENCHMARKS["cub"].repository, files, sha=BENCHMARKS["cub"].revision, needs_token=True)
    monkeypatch.delenv("HF_TOKEN")
    options = {"protocol": "official", "check_counts": False, "cache_dir": tmp_path / "own"}
    with pytest.raises(ValueError, match="could not be fetched"):
        load_benchmark("cub", **options)
    splits = load_benchmark("cub", token=hub.token, **options)
    assert {name: set(each["label"]) for name, each in splits.items()} == {"train": {99}, "test": {100}}
    test = load_benchmark("cub", split="test", token=hub.token, **options)
    assert test.features["label"].int2str(test[0]["label"]) == "bird 100"
    assert all(Path(each["filename"]).is_relative_to(tmp_path / "own") for each in test.cache_files)
    assert len(list((tmp_path / "own").rglob("test-0.parquet"))) == 1
    assert not list((tmp_path / "hub-cache").rglob("*.parquet"))
    with pytest.raises(ValueError, match="train, test"):
        load_benchmark("cub", split="calibration", **options)


def test_inshops_official_test_split_has_its_query_and_gallery_sides(tmp_path):
    rows = [(1, "train"), (1, "train"), (2, "query"), (2, "gallery"), (3, "gallery")]
    lines = ["5", "image_name item_id evaluation_status"]
    for number, (item, split) in enumerate(rows):
        path = tmp_path / f"img/MEN/Denim/id_0000000{item}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo(number)["bytes"])
        lines.append(f"{path.relative_to(tmp_path).as_posix()}  id_0000000{item}  {split}")
    (tmp_path / "Eval").mkdir()
    (tmp_path / "Eval/list_eval_partition.txt").write_text("\n".join(lines))
    options = {"protocol": "official", "archive": tmp_path, "check_counts": False}
    splits = load_benchmark("inshop", **options)
    assert (list(splits["train"]["identity"]), "side" in splits["train"].features) == (["id_00000001"] * 2, False)
    by_name = load_data("inshop", **options | {"archive": str(tmp_path)})
    for test in (splits["test"], load_data(splits["test"]), by_name):
        assert list(test["side"]) == ["probe", "reference", "reference"]
    assert list(load_data(splits["test"])["sample_id"]) == list(by_name["sample_id"])
    for name in ("inshop", "imagenet"):
        with pytest.raises(ValueError, match="for inshop from its official `archive`"):
            load_benchmark(name, protocol="official")


def test_imagenets_flat_archive_takes_the_mirrors_labels_from_the_devkit(tmp_path):
    from scipy.io import savemat

    for number in (1, 2, 3):
        (tmp_path / f"ILSVRC2012_val_{number:08}.JPEG").touch()
    with pytest.raises(ValueError, match=r"Unpack ILSVRC2012_devkit_t12\.tar\.gz"):
        load_benchmark("imagenet", archive=tmp_path)
    devkit = tmp_path / "ILSVRC2012_devkit_t12/data"
    devkit.mkdir(parents=True)
    (devkit / "ILSVRC2012_validation_ground_truth.txt").write_text("3\n1\n2\n")
    synsets = [(1, "n07", 0), (2, "n02", 0), (3, "n05", 0), (4, "n01", 3)]
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "num_children")]
    savemat(devkit / "meta.mat", {"synsets": np.array(synsets, dtype=fields)})
    assert [entry.label for entry in read_archive("imagenet", tmp_path)] == ["1", "2", "0"]


def test_the_command_names_the_pools_that_it_used(hub, cove, tmp_path):
    labels = {"label": list(range(70, 130))}
    serve(hub, "cub", train=labels, test=labels)
    small_models.save_timm(tmp_path / "model", "test_resnet")

    def run(*options):
        cove(
            "evaluate",
            "--data",
            "cub",
            "--no-check-counts",
            "--encoder",
            "model",
            "--image-size",
            32,
            "--draws",
            2,
            *options,
        )
        report = Report.load("cove-output")
        assert report.data["revision"] == BENCHMARKS["cub"].revision
        return report.data["pools"], report.counts.calibration_identities, report.counts.trial_identities

    assert run() == (["calibration", "test"], 60, 60)
    assert run("--pool", "test") == (["test"], 30, 30)
    assert run("--split", "fixed", "--cohort", 0.2) == (["calibration", "test"], 24, 30)


def test_any_hub_data_set_fetches_one_split(hub):
    files = {f"data/{split}-00000-of-00001.parquet": parquet(sku=["007", "7"]) for split in ("train", "test")}
    hub.add("me/products", files | {"README.md": b"Products\n"})
    with pytest.raises(ValueError, match="has the splits train, test"):
        load_data("me/products", identity_column="sku")
    assert list(load_data("me/products", identity_column="SKU", data_split="test")["identity"]) == ["007", "7"]
    assert not any("train-" in path for path in hub.paths("GET"))
    with pytest.raises(ValueError, match=r"no column identity\. Its columns are image, sku"):
        load_data("me/products", data_split="test")
    with pytest.raises(ValueError, match="no such repository"):
        load_data("me/absent")


@pytest.fixture(params=["offline mode", "no connection"])
def disconnect(request, hub, go_offline):
    def cut():
        if request.param == "offline mode":
            go_offline()
        hub.shutdown()
        hub.server_close()

    return cut


def test_a_cached_hub_data_set_is_read_offline(hub, disconnect):
    files = {f"data/{split}-0.parquet": parquet(identity=[split, "old"]) for split in ("train", "test", "validation")}
    repository = hub.add("me/MyProducts", files)
    repository.refs["v1"] = repository.refs["main"]
    repository.commit(files | {"data/test-0.parquet": parquet(identity=["new"])})

    def read(**options):
        found = read_source("me/MyProducts", Choices(**options))
        return list(found.dataset["sample_id"]), found.description

    asked = [{"data_split": "train"}, {"data_split": "test"}, {"data_split": "test", "data_revision": "v1"}]
    online = [read(**options) for options in asked]
    disconnect()
    with pytest.warns(UserWarning, match="read from the cache"):
        assert [read(**options) for options in asked] == online
    for options in ({}, {"data_split": "validation"}, {"data_split": "test", "data_revision": "v2"}):
        with pytest.raises(ValueError, match=r"cannot be reached\. The cache holds the split test"):
            read(**options)
    with pytest.raises(ValueError, match="No such data set is in the cache"):
        load_data("me/absent")


@pytest.mark.parametrize("name", ["cub", "landmarks"])
def test_a_cached_benchmark_is_read_offline(hub, disconnect, name):
    files = {f"data/{split}-0.parquet": parquet(label=[0, 150]) for split in ("train", "test")}
    hub.add(BENCHMARKS[name].repository, files, sha=BENCHMARKS["cub"].revision)
    online = identities(load_benchmark(name, check_counts=False))
    disconnect()
    assert identities(load_benchmark(name, check_counts=False)) == online


def test_a_damaged_shard_is_named(hub, tmp_path):
    whole = parquet(label=[0, 150])
    (tmp_path / "copy/data").mkdir(parents=True)
    for damaged in (whole[:100], whole[:4] + b"\xff" * 20 + whole[24:]):
        for name, content in {"train-0": whole, "test-0": whole, "test-1": damaged}.items():
            (tmp_path / f"copy/data/{name}.parquet").write_bytes(content)
        with pytest.raises(ValueError, match=r"data/test-1\.parquet: it is cut short, damaged"):
            load_benchmark("cub", archive="copy")
        hub.add("me/rows", {"data/test-0.parquet": damaged})
        with pytest.raises(ValueError, match=r"A file of me/rows at \w+ is damaged"):
            load_data("me/rows")


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("cars", {"cars_train_annos.mat": b"MATLAB 5.0"}, r"cars_train_annos\.mat is damaged"),
        ("cub", {"image_class_labels.txt": b"1 1\n2"}, r"line 2 of .*image_class_labels\.txt is damaged"),
        ("cub", {"image_class_labels.txt": b"1 1", "images.txt": b"2 b.jpg"}, "no class for image 2"),
        ("sop", {"Ebay_train.txt": b"\xff\xfe"}, r"Ebay_train\.txt is not text"),
        ("inshop", {"Eval/list_eval_partition.txt": b"1\nheader\nimg/a id train"}, "line 3 of .*partition"),
    ],
)
def test_a_damaged_listing_is_named(tmp_path, name, files, message):
    (tmp_path / "Eval").mkdir()
    for path, content in files.items():
        (tmp_path / path).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_benchmark(name, archive=tmp_path)
    with pytest.raises(ValueError, match="is a file: unpack it"):
        load_benchmark(name, archive=tmp_path / path)


def test_a_missing_image_goes_by_its_path(tmp_path):
    listings, images, _ = ARCHIVES["sop"]
    for path, text in listings.items():
        (tmp_path / path).write_text(text)
    ids = load_data("sop", archive=str(tmp_path), check_counts=False)["sample_id"]
    assert list(ids) == [str(tmp_path / image) for image in images]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_live_mirror(name):
    if name not in os.environ.get("COVE_LIVE_BENCHMARKS", "").split(","):
        pytest.skip("Set COVE_LIVE_BENCHMARKS to the mirrors to download, such as cub,cars.")
    pools = load_benchmark(name)
    assert sum(pools.num_rows.values()) == BENCHMARKS[name].rows
    assert min(pools["test"][0]["image"].size) > 0
