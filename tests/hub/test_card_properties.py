"""Model cards: any card is edited or refused, and what we write in one reads back."""

import re

import yaml
from hypothesis import event, example, given
from hypothesis import strategies as st
from strategies import damaged, texts, words

from cove_lightning.hub.card import with_metadata, with_result, with_section

START, END = (f"<!-- cove-lightning:report:{edge} -->" for edge in ("start", "end"))
OURS = "cove-lightning (faces)"
results = st.fixed_dictionaries(
    {
        "dataset": st.fixed_dictionaries({"name": words("LFW", "a - b", "---", "two\nlines", START)}),
        "metrics": st.lists(st.fixed_dictionaries({"value": st.floats(0, 1)}), max_size=1),
    }
)
sources = st.fixed_dictionaries({"source": st.fixed_dictionaries({"name": st.sampled_from([OURS, "theirs"])})})
entries = st.fixed_dictionaries(
    {"name": words("model"), "results": st.lists(st.builds(dict.__or__, results, sources), max_size=2)}
)
metadata = st.fixed_dictionaries(
    {}, optional={"license": words("mit"), "model-index": st.none() | st.lists(entries, max_size=2)}
)
# Lines of YAML that no dump of that metadata has.
ODD_LINES = [
    "# a - comment",
    "",
    "...",
    "base: &base {name: x}",
    "copy: *base",
    "<<: {model-index: []}",
    "model-index:",
    "model-index: {}",
    "model-index: ''",
    "model-index: &index [*index]",
    "- *base",
    "-",
    "date: 2024-13-01",
    "count: !!int x",
    "flag: !!bool x",
    "when: !!timestamp x",
    "note: |",
    "? [a]",
]


@st.composite
def valid_cards(draw):
    """A card in one of the styles of YAML, and its metadata."""
    data = draw(metadata)
    if data:
        data["tags"] = ["a"]  # without a list the whole mapping would be in braces, which is refused
    style = {"default_flow_style": draw(st.sampled_from([False, None])), "indent": draw(st.sampled_from([2, 4]))}
    text = yaml.safe_dump(data, sort_keys=False, **style)
    front = f"---\n{text}---\n" if data else ""
    body = draw(st.sampled_from(["", "# Title\n\nText", "Above\n\n---\n\nBelow\n", f"{START}\nold\n{END}\nAfter\n"]))
    return (front + body).replace("\n", draw(st.sampled_from(["\n", "\r\n"]))), data


@st.composite
def odd_cards(draw):
    lines = draw(valid_cards())[0].splitlines(keepends=True)
    for line in draw(st.lists(st.sampled_from([*ODD_LINES, START, END]), max_size=2)):
        lines.insert(draw(st.integers(min(1, len(lines)), len(lines))), f"{line}\n")
    return "".join(lines)


def metadata_of(card):
    front = re.match(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", card, re.DOTALL | re.MULTILINE)
    return (yaml.safe_load(front[1]) if front else None) or {}


def results_of(data, source):
    every = [result for entry in data.get("model-index") or [] for result in entry["results"]]
    return [result for result in every if result["source"]["name"] == source]


def edit(card, result):
    return with_result(with_section(card, "report", "New text"), "model", "faces", result, lambda name: "report.md")


@given(damaged(odd_cards()), st.none() | results)
@example("---\ndate: 2024-13-01\n---\n", None)
@example("---\nflag: !!bool x\n---\n", None)
@example("---\nwhen: !!timestamp x\n---\n", None)
@example("---\nmodel-index: &index\n- *index\n---\n", None)
def test_any_card_is_edited_or_refused(card, result):
    try:
        once = edit(card, result)
        twice = edit(once, result)
    except ValueError as error:
        if "card" not in str(error):  # it has leaked from a library
            raise
        event("refused")
    else:
        event("edited")
        assert twice.count("New text") == 1
        assert twice.count(OURS) == once.count(OURS)


@given(valid_cards(), results)
@example(("", {}), {"dataset": {"name": "a\x85b\u2028c"}})
def test_a_result_reads_back_and_the_rest_of_the_card_stays(drawn, result):
    card, before = drawn
    edited = edit(card, result)
    after = metadata_of(edited)
    metrics = [each | {"args": {"cove_report": "faces"}} for each in result.get("metrics", ())]
    assert results_of(after, OURS) == [result | {"metrics": metrics, "source": {"name": OURS, "url": "report.md"}}]
    assert after["model-index"][0]["results"][-1]["source"]["name"] == OURS
    assert results_of(after, "theirs") == results_of(before, "theirs")
    assert after | {"model-index": None} == before | {"model-index": None}
    assert edit(edited, result) == edited


@given(valid_cards(), texts, texts)
def test_a_section_reads_back_and_replaces_the_earlier_one(drawn, earlier, text):
    card = drawn[0]
    edited = with_section(
        with_section(card, "report", f"({earlier})".replace("\r", "")), "report", f"({text})".replace("\r", "")
    )
    above, section, below = re.split(f"^{START}|^{END}", edited, flags=re.MULTILINE)
    assert section.replace("\r", "") == f"\n({text})\n".replace("\r", "")
    parts = re.split(f"^{START}|^{END}", card, flags=re.MULTILINE)
    assert (above, below) == (parts[0], parts[2]) if parts[1:] else above.startswith(card)


@given(valid_cards(), words("mit", "a: b"))
def test_metadata_and_a_section_at_the_top_keep_the_rest_of_the_card(drawn, value):
    card, before = drawn
    edited = with_section(
        with_metadata(card, {"license": value, "tags": ["b"], "absent": None}), "use", "Code", at_top=True
    )
    assert metadata_of(edited) == before | {"license": value, "tags": [*before.get("tags", ()), "b"]}
    body = edited.partition("use:end -->")[2]
    assert all((line in body) == (line in card) for line in ("Above", "Below", "After"))
    assert "# Title" not in body
