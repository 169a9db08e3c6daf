"""Ranking reports that were made apart: which of them can be compared, and by how much they differ."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations
from math import hypot
from statistics import NormalDist

from cove_lightning.report.gaps import Difference
from cove_lightning.report.records import Findings
from cove_lightning.report.render.headline import COVERAGE, cove_rows


def reasons_to_leave_out(reports: Mapping[str, Findings]) -> dict[str, str]:
    """Why each report cannot join the largest set whose fingerprints agree. Of equal sets, the first is kept."""
    reasons = {}
    for name, report in reports.items():
        if not cove_rows(report):
            reasons[name] = "it has no TAR at a guaranteed FAR"
        elif report.fingerprint is None:
            reasons[name] = "it is of a release that recorded no fingerprint, so evaluate it again"
    usable = {name: report for name, report in reports.items() if name not in reasons}
    sizes = Counter(report.fingerprint for report in usable.values())
    leader = max(usable, key=lambda name: sizes[usable[name].fingerprint], default="")
    shared = {row.far for row in cove_rows(usable[leader])} if usable else set()
    for name, report in usable.items():
        own = {row.far for row in cove_rows(report)}
        if report.fingerprint != usable[leader].fingerprint:
            reasons[name] = f"beside {leader}, it has {' and '.join(_unlike(report, usable[leader]))}"
        elif len({_inputs_hash(report), _inputs_hash(usable[leader])} - {None}) > 1:
            reasons[name] = f"beside {leader}, it has other inputs under the same labels"
        elif shared.isdisjoint(own):
            reasons[name] = "it has none of the FARs that the others share"
        else:
            shared &= own
    return reasons


def unpaired_differences(reports: Mapping[str, Findings]) -> Iterator[Difference]:
    """The gaps at each FAR that all have. Reports keep no figures by identity, so their errors count as independent."""
    rows = {name: {row.far: row for row in cove_rows(report)} for name, report in reports.items()}
    for far in sorted(set.intersection(*map(set, rows.values())), reverse=True):
        tars = {name: own[far].tar or 0.0 for name, own in rows.items()}
        for better, worse in combinations(sorted(tars, key=tars.__getitem__, reverse=True), 2):
            gap = tars[better] - tars[worse]
            first, second = (rows[name][far].tar_population_error for name in (better, worse))
            if first is None or second is None:
                yield Difference(far, better, worse, gap, None, None)
            else:
                reach = NormalDist().inv_cdf((1 + COVERAGE) / 2) * hypot(first, second)
                yield Difference(far, better, worse, gap, gap - reach, gap + reach)


def _inputs_hash(report: Findings) -> str | None:
    """The hash of the images, clips or texts, which the commands record. That of a file of embeddings is not one."""
    data = report.data or {}
    return data.get("sha256") if "modality" in data else None


def _unlike(report: Findings, leader: Findings) -> Iterator[str]:
    assert report.fingerprint
    assert leader.fingerprint
    if report.fingerprint.labels != leader.fingerprint.labels:
        yield f"other labels ({report.counts.samples:,} samples of {report.counts.identities:,} identities)"
    theirs = leader.settings.protocol
    settings = [
        f"{key} {value}, not {theirs[key]}" for key, value in report.settings.protocol.items() if value != theirs[key]
    ]
    if report.fingerprint.protocol != leader.fingerprint.protocol:
        yield f"another protocol ({'; '.join(settings) or 'of another release'})"
