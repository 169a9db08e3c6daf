"""Images or clips of one content within an identity. A copy is an easy true match, and would raise the TAR.

No row is dropped, since a trial list or a search may need it. The copies get one sample id, which counts once on each
side, and which is never its own match across sides.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from cove_lightning.core import feedback
from cove_lightning.data.source import Source


def counted_ids(identities: Sequence[str], sample_ids: Sequence[str], contents: Sequence[Hashable]) -> list[str]:
    """Each row's sample id, with one id for the rows of an identity that have one content. None is no content."""
    ids_of: dict[tuple[str, Hashable], set[str]] = defaultdict(set)
    contents_of: dict[tuple[str, str], set[Hashable]] = defaultdict(set)
    rows = list(zip(identities, sample_ids, contents, strict=True))
    for identity, sample_id, content in rows:
        ids_of[identity, content].add(sample_id)
        contents_of[identity, sample_id].add(content)
    shared = {}
    for (identity, content), ids in ids_of.items():
        if content is not None and len(ids) > 1:
            # The shortest is most often the original, and does not depend on the order of the rows.
            chosen = min(ids, key=lambda each: (len(each), each))
            # An id need only be unique within its side, so on the other side it may name another sample.
            is_free = len(contents_of[identity, chosen]) == 1
            shared[identity, content] = chosen if is_free else " = ".join(sorted(ids))
    return [shared.get((identity, content), sample_id) for identity, sample_id, content in rows]


def count_copies(identities: Sequence[str], sample_ids: Sequence[str], counted: Sequence[str]) -> int:
    """How many samples are copies of another one."""
    return len(set(zip(identities, sample_ids, counted, strict=True))) - len(set(zip(identities, counted, strict=True)))


def counted_once(source: Source, contents: Sequence[Hashable]) -> Source:
    """A source with identities and sample ids, with the `counted_ids` and the number of its copies if it has any."""
    identities, sample_ids = source.labels["identities"], source.labels["sample_ids"]
    counted = counted_ids(identities, sample_ids, contents)
    if not (count := count_copies(identities, sample_ids, counted)):
        return source
    feedback.say(
        f"Samples of {source.name} that are copies of another of their identity: {count:,}. An evaluation or a "
        "verifier counts each content once."
    )
    return replace(source, counted_ids=counted, description=source.description | {"copies": count})
