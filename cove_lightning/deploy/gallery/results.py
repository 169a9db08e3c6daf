"""The result of a search: which probes can be searched, and the answer and the reason that each one gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cove_lightning.core.doubts import Doubt
from cove_lightning.core.scoring.nearest import Nearest
from cove_lightning.core.scoring.scores import Score
from cove_lightning.deploy.arguments import why_unusable
from cove_lightning.deploy.gallery.contents import Contents

UNREADABLE = "not searched: it is empty or cannot be read"
OUT_OF_REACH = "the gallery's FPIR is unreachable"
TOO_FAR = "too many strangers score as high"
TIED = "another identity has the same score"
_IN_SEARCH: dict[str, str] = {doubt: doubt.in_search for doubt in Doubt}


class Candidate(NamedTuple):
    """One of the enrolled identities that are nearest to a probe.

    Attributes:
        identity: Its name.
        score: The probe's best score against its samples.
    """

    identity: str
    score: float


class ThresholdPair(NamedTuple):
    """One of the calibration scores that set a gallery's threshold.

    Attributes:
        identity: The identity of the calibration sample.
        nearest: The other enrolled identity that it scores highest against.
        score: That score.
    """

    identity: str
    nearest: str
    score: float


@dataclass(frozen=True)
class Found:
    """What `Gallery.search` returns. Each field has one entry for each probe.

    Attributes:
        identities: The match, or None where there is none.
        scores: The best score against the gallery, whether or not it is a match. NaN if it was not searched.
        p_values: The lowest mean FPIR at which the best candidate would be a match. NaN if it was not searched.
        candidates: The nearest identities, best first. Only a match carries the guarantee.
        tied: Whether another identity has the same best score, so that the match was picked at random.
        reasons: Why there is no match, or a doubt about one, such as a text that was cut. Otherwise the empty string.
    """

    identities: list[str | None]
    scores: Tensor
    p_values: Tensor
    candidates: list[list[Candidate]]
    tied: list[bool]
    reasons: list[str]


@dataclass(frozen=True)
class Probes:
    """The quantised `vectors` of those probes that can be searched, their `places` among all, and a note on each."""

    vectors: Tensor
    places: Sequence[int]
    notes: list[str]

    @classmethod
    def searchable(
        cls, vectors: Tensor, score: Score, found: Sequence[Sequence[str]], places: Sequence[int], count: int
    ) -> "Probes":
        """Keep the probes that can be searched. Of `count` probes, `vectors` and `found` describe those at `places`."""
        notes, usable = [UNREADABLE] * count, []
        for row, (place, lacks_direction) in enumerate(zip(places, score.lacks_direction(vectors), strict=True)):
            own = found[row] if found else ()
            if reason := why_unusable(own, lacks_direction):
                notes[place] = f"not searched: {reason}"
            else:
                notes[place] = "; ".join(f"the input was {_IN_SEARCH[doubt]}" for doubt in own)
                usable.append(row)
        return cls(vectors if len(usable) == len(vectors) else vectors[usable], [places[row] for row in usable], notes)

    def results(self, contents: Contents, best: Nearest, top_k: int) -> Found:
        """The results, from each searched probe's best identities. Those have a second place, which shows a tie."""
        enrolled, calibrated, count = contents.enrolled, contents.calibrated, len(self.notes)
        first, second = best.scores[:, 0], best.scores[:, 1]
        readable = calibrated.samples.units.to_user_scale(best.scores)
        names = enrolled.names_of(best.owners[:, : min(top_k, len(enrolled.keys))]).tolist()
        scores, p_values = np.full((2, count), np.nan)
        scores[self.places] = readable[:, 0]
        p_values[self.places] = calibrated.p_values(first)
        matches: list[str | None] = [None] * count
        candidates: list[list[Candidate]] = [[] for _ in range(count)]
        tied, reasons = np.zeros(count, dtype=bool), list(self.notes)
        tied[self.places] = (second == first) & (first > -np.inf)
        no_match = TOO_FAR if calibrated.depth else OUT_OF_REACH
        is_match = (first > calibrated.threshold).tolist()
        for place, own, own_scores, matched in zip(self.places, names, readable.tolist(), is_match, strict=True):
            matches[place] = own[0] if matched else None
            candidates[place] = list(map(Candidate, own, own_scores))
            verdict = (TIED if tied[place] else "") if matched else no_match
            reasons[place] = "; ".join(filter(None, (verdict, reasons[place])))
        return Found(matches, torch.from_numpy(scores), torch.from_numpy(p_values), candidates, tied.tolist(), reasons)
