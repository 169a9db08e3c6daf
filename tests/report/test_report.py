import csv
import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import fsspec
import pytest
from markdown_it import MarkdownIt
from matplotlib import pyplot
from support import HOSTILE, ROOT, noisy

from cove_lightning import Report, compare, evaluate
from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import TableBlock, printable

STORED = ROOT / "tests" / "stored" / "report_1.json"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources, self.links = set(), [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.texts.append(data)


def markdown(path):
    return Page(MarkdownIt("commonmark").enable("table").render(Path(path).read_text()))


def hostile_report():
    embeddings, identities = noisy()
    groups = [HOSTILE[each % len(HOSTILE)] for each in identities]
    names = [f"{group} {each}" for group, each in zip(groups, identities.tolist(), strict=True)]
    report = evaluate(embeddings, names, groups=groups, far=(0.05, 1e-4), rules="all", draws=3, diagnostics=True)
    return replace(report, encoder={"name": HOSTILE[0]}, data={"name": " ".join(HOSTILE)}, checkpoint=HOSTILE[1])


def test_a_report_loads_back_whole_from_strict_json():
    report = hostile_report()
    folder = report.save("deep/out")
    assert Report.load(folder) == Report.load("deep/out/report.json") == report
    stored = json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)
    assert stored["format_version"] == 1
    assert {key: stored["results"][-1][key] for key in ("far", "level", "reachable", "tar", "measured_far")} == {
        "far": 1e-4,
        "level": 0,
        "reachable": False,
        "tar": None,
        "measured_far": None,
    }


def test_names_stay_text_in_every_format():
    report = hostile_report()
    report.save("out")
    for page in (Page(Path("out/report.html").read_text()), markdown("out/report.md")):
        assert "script" not in page.tags
        assert page.links
        assert all(re.fullmatch("#[a-z-]+", link) for link in page.links)
        assert all(printable(name) in page.texts for name in HOSTILE)
        assert len(page.sources) == 5
    assert all(source.startswith("data:image/png") for source in Page(Path("out/report.html").read_text()).sources)
    assert "{{" not in Path("out/report.md").read_text()
    assert "script" not in Page(report._repr_html_()).tags
    assert "\x1b" not in str(report)
    assert all(name in "".join(str(report).split()) for name in ("[boldred]x[/]", "<script>alert(1)</script>"))


def test_names_stay_text_in_a_comparison():
    embeddings, identities = noisy()
    comparison = compare(
        {name: embeddings[:, index:] for index, name in enumerate(HOSTILE)}, identities, far=0.1, draws=2
    )
    comparison.save("out")
    for page in (Page(Path("out/comparison.html").read_text()), markdown("out/comparison.md")):
        assert all(printable(name) in page.texts for name in HOSTILE)
    cells = {cell for row in csv.reader(io.StringIO(Path("out/comparison.csv").read_text("utf-8-sig"))) for cell in row}
    assert {"'=1+1", "a|b"} <= cells
    assert "=1+1" not in cells


def test_it_leads_with_the_answer_and_its_guarantee():
    report = evaluate(*noisy(), far=(0.1, 1e-4), confidence=0.9, draws=5)
    text = " ".join(str(report).split())
    assert text.startswith(
        f"COVE report COVE accepts {report.result(0.1).tar:.1%} of true matches at a false-accept rate of at most 1 in "
        "10, a rate that is guaranteed with 90% confidence for new identities like these."
    )
    assert all(
        words in text for words in ("at least 90% of calibration sets", "unreachable", "says nothing about deployment")
    )


def test_the_plots_show_the_figures_and_the_unreachable_range():
    report = evaluate(*noisy(), far=(0.1, 0.01, 1e-4), draws=5)
    tar, _, spread = report.plot().axes
    assert list(tar.lines[0].get_ydata()) == [report.result(far).tar for far in (0.01, 0.1)]
    assert tar.patches[0].get_x() + tar.patches[0].get_width() == pytest.approx(1 / 231, rel=0.05)
    assert spread.collections[0].get_offsets()[:, 1].tolist() == report.result(0.1).tar_by_draw
    pyplot.close("all")


@pytest.mark.parametrize("options", [{"far": 1e-6}, {"draws": 1, "far": 0.1}])
def test_reports_with_missing_figures_still_render(options):
    report = evaluate(*noisy(), diagnostics=True, **options)
    assert Report.load(report.save("out")) == report


def test_format_1_opens_whole_and_unknown_keys_are_ignored():
    stored = json.loads(STORED.read_text())
    loaded = Report.load(STORED).to_dict()
    rows = [new | old for new, old in zip(loaded["results"], stored["results"], strict=True)]
    assert loaded == loaded | stored | {"settings": loaded["settings"] | stored["settings"], "results": rows}
    stored["results"][0]["later"] = stored["later"] = 1
    Path("report.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    assert Report.load(".") == Report.load(STORED)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"reachable": true', '"reachable": "yes"'), r"results\[0\].reachable"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 3'), "format 3.*Upgrade"),
    ],
)
def test_a_damaged_report_is_refused(damage, message):
    Path("report.json").write_text(damage(STORED.read_text()))
    with pytest.raises(ValueError, match=message):
        Report.load("report.json")


def test_a_failed_save_leaves_the_old_report(monkeypatch):
    old = Report.load(STORED)
    before = {path: path.read_bytes() for path in old.save("out").iterdir()}
    written = []

    def fsync(descriptor):
        written.append(descriptor)
        if len(written) == 4:
            raise OSError("disk full")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(OSError, match="disk full"):
        evaluate(*noisy(), draws=2).save("out")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_a_name_that_a_folder_lacks_is_not_passed_over():
    report = Report.load(STORED)
    Path("logs/cove/val").mkdir(parents=True)
    Path("logs/cove/val/report.json").write_bytes(STORED.read_bytes())
    assert Report.load("logs", name="val") == report
    with pytest.raises(FileNotFoundError, match=r"no report named vall\. Its reports are named val"):
        Report.load("logs", name="vall")
    for source in ("logs/cove/val", STORED):
        with pytest.raises(ValueError, match="no report named vall"):
            Report.load(source, name="vall")


def test_a_report_is_saved_at_a_url_and_over_nothing_else(tmp_path):
    report, url, system = Report.load(STORED), f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    assert Report.load(report.save(report.save(url))) == report
    assert (len(system.ls(url)), list(tmp_path.iterdir())) == (7, [])
    system.pipe_file(f"{url}/report.md", b"mine")
    with pytest.raises(FileExistsError, match=r"run holds a report\.md"):
        report.save(url)
    assert system.cat_file(f"{url}/report.md") == b"mine"


def test_a_missing_result_lists_those_present():
    with pytest.raises(ValueError, match=r"FARs 0\.05 and the rules cove, oracle, quantile"):
        evaluate(*noisy(), far=0.05, draws=1).result(0.01)


@pytest.mark.parametrize(
    "text", ["=1", "+A1", "-1+1", "-1-cmd|x", "-1\n=1", "-e1", "--1", "@SUM(A1)", " =1", "\t1", "\r1"]
)
def test_every_start_of_a_formula_is_guarded_in_a_csv(text):
    assert list(csv.reader(io.StringIO(pages.to_csv([text], [[-1]]).decode("utf-8-sig"), newline=""))) == [
        [f"'{text}"],
        ["-1"],
    ]


def test_what_would_not_run_as_a_formula_is_unchanged_in_a_csv():
    texts = ["-1", "+1", "-0.50", "-.5", "-1e-3", "-1,5", "-1,234.50", " -7", "-5%", "-$3", "+4930123456", "-", "a=b"]
    assert list(csv.reader(pages.to_csv(texts, [texts]).decode("utf-8-sig").splitlines())) == [texts, texts]


def test_a_tables_header_stays_text_too():
    blocks = [TableBlock(HOSTILE, [HOSTILE])]
    Path("page.md").write_text(pages.to_markdown(blocks))
    for page in (markdown("page.md"), Page(pages.to_html(blocks, {}, whole_page=False))):
        assert all(page.texts.count(printable(name)) == 2 for name in HOSTILE)


def test_what_would_reorder_or_break_a_line_is_spelled_out():
    assert printable("a\u202eb\u2066c\u2028d\x85é") == r"a\u202eb\u2066c\u2028d\x85é"
