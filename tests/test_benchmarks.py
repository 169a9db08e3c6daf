"""Each loader, through the real `datasets` library, on small repositories with the mirrors' names and columns."""

import gzip
import io
import os
import shutil

import datasets
import numpy as np
import pytest
import small_models
from PIL import Image
from scipy.io import loadmat, savemat
from support import shared_file

from cove_lightning import Report, load_benchmark, load_data
from cove_lightning.data.catalogue import BENCHMARKS

pytestmark = pytest.mark.filterwarnings("ignore:This copy of")


def photo(seed):
    stream = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)).save(stream, "png")
    return {"bytes": stream.getvalue(), "path": None}


def parquet(first_seed=0, **columns):
    count, stream = len(next(iter(columns.values()))), io.BytesIO()
    photos = [photo(first_seed + row) for row in range(min(count, 200))]
    images = [photos[row % len(photos)] for row in range(count)]
    datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image()).to_parquet(stream)
    return stream.getvalue()


def serve(hub, name, gated=False, **splits):
    files = {
        f"data/{split}-00000-of-00001.parquet": parquet(1000 * index, **columns)
        for index, (split, columns) in enumerate(splits.items())
    }
    hub.add(BENCHMARKS[name].repository, files, sha=BENCHMARKS[name].revision, gated=gated).commit({})


def identities(pools):
    return [set(pools[name].unique("identity")) for name in ("calibration", "test")]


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


def test_inshop_on_all_its_ids(hub):
    items = gzip.decompress(shared_file("inshop_item_ids.txt.gz").read_bytes()).decode().split()
    serve(hub, "inshop", data={"item_ID": items, "category2": [item.split("_")[1] for item in items]})
    calibration, test = identities(load_benchmark("inshop"))
    assert (len(calibration | test), calibration & test, "id_00000080" in calibration | test) == (7980, set(), True)
    assert list(map(len, identities(load_benchmark("inshop", paper_identities=True)))) == [4081, 3998]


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
    with pytest.raises(ValueError, match="share 1 identities"):
        load_benchmark("sop", check_counts=False)
    serve(hub, "imagenet", gated=True, validation={"label": [0]})
    with pytest.raises(ValueError, match=r"gated\. Accept its terms.*hf auth login"):
        load_benchmark("imagenet")


def test_the_real_cub_annotations_add_up():
    pools = load_benchmark("cub", archive=shared_file("annotations/cub"))
    assert (list(pools.num_rows.values()), list(map(len, identities(pools)))) == ([5864, 5924], [100, 100])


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
    with pytest.raises(ValueError, match="no such data set"):
        load_data("me/absent")


@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_live_mirror(name):
    if name not in os.environ.get("COVE_LIVE_BENCHMARKS", "").split(","):
        pytest.skip("Set COVE_LIVE_BENCHMARKS to the mirrors to download, such as cub,cars.")
    pools = load_benchmark(name)
    assert sum(pools.num_rows.values()) == BENCHMARKS[name].rows
    assert min(pools["test"][0]["image"].size) > 0
