"""Hypothesis strategies for files that are nearly valid, since random bytes seldom pass a parser's first line."""

from hypothesis import strategies as st

MARKS = [*"\"',;|\t\n\r \0\\-:#[]{}&*!?.01\ufeff\xa0\x85\u2028", "\r\n", '""', "é", "²", "٣", "😀"]
texts = st.lists(st.sampled_from([*MARKS, "a", "b", "Ann"]), max_size=5).map("".join)


def words(*choices):
    """Mostly one of the choices, and at times any text."""
    return st.sampled_from([*choices * 9, None]).flatmap(lambda word: texts if word is None else st.just(word))


@st.composite
def damaged(draw, contents):
    """Text or bytes with up to two places cut out, overwritten or added to."""
    content = draw(contents)
    insertions = st.sampled_from(["", *MARKS]) if isinstance(content, str) else st.binary(max_size=2)
    for _ in range(draw(st.integers(0, 2))):
        # The draw must not depend on the length, which for a workbook varies with the time at which it was saved.
        start = len(content) * draw(st.integers(0, 1000)) // 1000
        stop = start + draw(st.sampled_from([0, 0, 1, 1, 2, len(content)]))
        content = content[:start] + draw(insertions) + content[stop:]
    return content


@st.composite
def encoded(draw, contents):
    """Text as bytes, mostly in UTF-8."""
    encoding = draw(st.sampled_from(["utf-8"] * 8 + ["utf-8-sig"] * 2 + ["utf-16", "cp1252"]))
    return draw(contents).encode(encoding, "replace")
