"""`Matching`: propose pairs, have a sample reviewed, and list those that keep a false discovery rate."""

import os
from dataclasses import dataclass
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np

from cove_lightning.core import hashing, options
from cove_lightning.core.feedback import counted
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.core.rules.discovery import DiscoveryRule
from cove_lightning.core.warning_classes import GuaranteeWarning, warn
from cove_lightning.deploy import arguments
from cove_lightning.deploy.matching import commitment, wording
from cove_lightning.deploy.matching.commitment import Commitment
from cove_lightning.deploy.matching.proposing import SCORES, Floor, propose
from cove_lightning.deploy.matching.tables import usable_rows
from cove_lightning.storage import folders


@dataclass(frozen=True)
class MatchList:
    """What `Matching.decide` returns.

    Attributes:
        pairs: Of shape `(pairs, 2)`, best first: a probe's row and a reference's, or two rows of one table.
        scores: The score of each pair.
        reviewed: Whether the review confirmed each pair. The FDR is promised of the others.
        groups: A number for each row. In one table, `pairs` are exactly the pairs of rows with equal numbers. With
            two tables the probes come first, and rows share a number if a chain of pairs joins them; the promise does
            not count the pairs that such a chain only implies.
        cut: How many of the best proposals passed. It is 0 if none did.
        promise: What is promised and what is not, in one sentence.
        advice: What a new job should change, if nothing passed or matches seem to lie beyond the proposals.
            Otherwise the empty string.
    """

    pairs: np.ndarray
    scores: np.ndarray
    reviewed: np.ndarray
    groups: np.ndarray
    cut: int
    promise: str
    advice: str


class Matching:
    """Lists the matches between two tables, or the duplicates in one, with a guaranteed share of wrong ones.

    That share is the false discovery rate (FDR). It needs no labels, only a person's answers for a random sample of the
    proposed pairs. The promise is fixed here, before any answer, and assumes nothing about the data.

    Args:
        probes: Embeddings of shape `(rows, width)`, what `load_embeddings` returns or, with `encoder`, a list of texts,
            paths or images. A row that is blank, unreadable or without a direction is never proposed.
        references: The other table, in the same forms. Without it, the duplicates among the probes are found.
        fdr: The share of the listed pairs that may be wrong, among those that nobody reviewed. It is kept on average,
            and twice it is kept with 95% confidence.
        confidence: Keep the FDR itself for this one list, with this probability.
        score: `whitened`, fitted on the rows themselves, or `cosine`. By default, `whitened` up to a width of
            4,096. Fewer than ten distinct rows always get the cosine.
        min_score: The least score of a proposed pair or, in one table, the least mean score between two groups that
            are joined. By default it is 0.4, or lower while every proposal is still reviewed, and two tables also
            propose all the rows that are each other's nearest.
        review_size: How many pairs a person will answer for, at most. If there are fewer proposals, all are reviewed.
        seed: Picks the pairs to review.
        encoder: An `Encoder` for raw inputs.

    Raises:
        ValueError: If a table has no usable row or is too large, or the two were not embedded alike.

    Warns:
        GuaranteeWarning: If so many answers cannot reach the FDR, whatever they are.

    Example:
        >>> import torch
        >>> matching = Matching(torch.eye(100), torch.eye(100).roll(1, dims=0), review_size=40)
        >>> found = matching.decide([(probe + 1) % 100 == reference for probe, reference in matching.to_review])
        >>> len(found.pairs), int(found.reviewed.sum())
        (100, 40)
    """

    def __init__(
        self,
        probes: Any,
        references: Any = None,
        *,
        fdr: float = 0.05,
        confidence: float | None = None,
        score: str | None = None,
        min_score: float | None = None,
        review_size: int = 200,
        seed: int = 0,
        encoder: Any = None,
    ) -> None:
        fdr = options.check_share("fdr", fdr)
        confidence = None if confidence is None else options.check_share("confidence", confidence)
        score = None if score is None else options.check_choice("score", score, SCORES)
        min_score = None if min_score is None else options.check_cosine("min_score", min_score)
        review_size = options.check_integer("review_size", review_size, 1, options.MAX_REVIEWED)
        seed = options.check_integer("seed", seed, 0)
        arguments.common_encoder(encoder, probes=probes, references=references)
        tables = usable_rows({PROBE: probes} | ({} if references is None else {REFERENCE: references}), encoder)
        keys = np.concatenate([hashing.row_keys(table.vectors.cpu().numpy()) for table in tables])
        floor = Floor(min_score, reviewable=min(review_size, 2 * len(keys)))
        found = propose([table.vectors.to(tables[0].vectors.device) for table in tables], score, floor, seed)
        own, others = tables[0].rows, tables[-1].rows
        candidates = np.full((tables[0].count, found.candidates.shape[1]), -1)
        candidates[own] = np.where(found.candidates < 0, -1, others[found.candidates])
        candidate_scores = np.zeros(candidates.shape)
        candidate_scores[own] = found.candidate_scores.round(6)
        # A job with other proposals must not review the places that an earlier job's answers have shown.
        count = len(found.pairs)
        random = hashing.generator("review", seed, count)
        rule = DiscoveryRule(fdr, confidence, count, min(review_size, count), of_groups=references is None)
        self._fixed = Commitment(
            fdr=fdr,
            confidence=confidence,
            seed=seed,
            rows=[table.count for table in tables],
            content=sha256(keys.tobytes()).hexdigest(),
            proposals=list(zip(own[found.pairs[:, 0]].tolist(), others[found.pairs[:, 1]].tolist(), strict=True)),
            scores=found.scores.round(6).tolist(),
            sample=random.permutation(count)[: rule.answers_to_ask()].tolist(),
            candidates=candidates.T.tolist(),
            candidate_scores=candidate_scores.T.tolist(),
            left_out=[table.left_out for table in tables],
            score=found.score,
            floor=found.floor,
            next_score=found.next_score,
            join_ends=found.join_ends,
            capped_at=found.capped_at,
        ).sealed()
        if shortfall := wording.shortfall_of(self._fixed.rule):
            warn(shortfall, GuaranteeWarning)

    @property
    def fdr(self) -> float:
        """The false discovery rate that is kept. It is fixed before the review, and cannot be changed."""
        return self._fixed.fdr

    @property
    def confidence(self) -> float | None:
        """The probability with which the FDR is kept, or None if it is kept on average."""
        return self._fixed.confidence

    @property
    def score(self) -> str | None:
        """The name of the score that proposed the pairs. A job saved by release 0.3 has None."""
        return self._fixed.score or None

    @property
    def min_score(self) -> float | None:
        """The lowest score that is proposed, as given or as chosen by default. A job saved by release 0.3 has None."""
        return self._fixed.floor if isinstance(self._fixed.floor, float) else None

    @property
    def proposals(self) -> np.ndarray:
        """Of shape `(proposals, 2)`, best first: a probe's row and a reference's, or two rows of one table."""
        return self._fixed.pairs

    @property
    def to_review(self) -> np.ndarray:
        """Of shape `(answers, 2)`, the proposals that a person must answer for, in random order."""
        return self.proposals[self._fixed.places]

    def decide(self, answers: Any) -> MatchList:
        """List the matches, from the answers of the review.

        Args:
            answers: For each pair of `to_review`, True or 1 if it is a match. Give False or 0 where you are unsure.

        Raises:
            ValueError: If an answer is missing. People skip the hard pairs, so the rest would be no random sample.
        """
        fixed = self._fixed
        right = _checked(answers, len(fixed.sample))
        is_listed, cut = listed_proposals(fixed, right)
        listed = np.flatnonzero(is_listed)
        pairs, reviewed = fixed.pairs[listed], np.isin(listed, fixed.places)
        # Format 1 proposed single links within one table, so its promise does not cover the groups that they chain.
        is_of_links = len(fixed.rows) == 1 and not fixed.rule.of_groups
        return MatchList(
            pairs=pairs,
            scores=np.array(fixed.scores)[listed],
            reviewed=reviewed,
            groups=fixed.groups_of(pairs[reviewed] if is_of_links else pairs),
            cut=cut,
            promise=wording.promise_of(fixed, len(pairs), int(reviewed.sum())),
            advice=wording.advice_of(fixed, right, cut),
        )

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write matching.json into a folder, and return the folder. It holds row numbers and scores, and no inputs.

        Args:
            folder: Where to write. It is created if it does not exist.

        Raises:
            FileExistsError: If the folder holds another matching, whose answers would then be lost.
        """
        content = self._fixed.to_json()

        def same(place: Path) -> list[str]:
            return [commitment.FILE] if folders.content_of(place / commitment.FILE) == content else []

        return folders.save(folder, {commitment.FILE: content}, same)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> Self:
        """Load a matching that `save_pretrained` or `cove match` wrote.

        Args:
            folder: The folder that holds matching.json.

        Raises:
            ValueError: If that file was edited.
        """
        loaded = cls.__new__(cls)
        loaded._fixed = Commitment.load(folder)
        return loaded

    def __repr__(self) -> str:
        rule = self._fixed.rule
        return f"Matching({rule.proposals:,} proposals, {rule.reviewed:,} to review, fdr={self.fdr:g})"


def commitment_of(matching: Matching) -> Commitment:
    """What a matching has fixed, for the files of a job."""
    return matching._fixed


def _checked(answers: Any, count: int) -> np.ndarray:
    given = answers.tolist() if hasattr(answers, "tolist") else list(answers)
    if len(given) != count:
        raise ValueError(f"Give an answer for each of the {count:,} pairs of `to_review`; found {len(given):,}.")
    # Text is refused, since "no" would count as true.
    if odd := [place for place, each in enumerate(given) if not (_is_number(each) and each in (0, 1))]:
        raise ValueError(
            f"Each answer must be True or False. Found {counted(len(odd), 'other value')}, such as number {odd[0]}: "
            f"{given[odd[0]]!r:.40}. Answer every pair, with False where you are unsure."
        )
    return np.array(list(map(bool, given)), dtype=bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def listed_proposals(fixed: Commitment, right: np.ndarray) -> tuple[np.ndarray, int]:
    """Return whether each proposal is listed, and how many of the best ones passed."""
    rule, places = fixed.rule, fixed.places
    cut = rule.cut(places, ~right, np.array(fixed.join_ends, dtype=np.int64) if rule.of_groups else None)
    if not rule.of_groups:
        is_listed = np.arange(rule.proposals) < cut
        is_listed[places] = right
        return is_listed, cut
    pairs = fixed.pairs
    is_listed = np.zeros(len(pairs), dtype=bool)
    if cut and rule.reviewed < rule.proposals:
        wrong = np.sort(places[~right & (places < cut)])
        is_listed[:cut] = _without_weaker_rows(pairs[:cut], np.array(fixed.scores[:cut]), wrong)
        if not rule.passes(len(wrong), int(is_listed.sum() - is_listed[places].sum())):
            is_listed[:] = False
            cut = 0
    groups = fixed.groups_of(pairs[is_listed])
    _join_confirmed(groups, pairs[np.sort(places[right])])
    return groups[pairs[:, 0]] == groups[pairs[:, 1]], cut


def _without_weaker_rows(pairs: np.ndarray, scores: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Return which pairs remain once each `wrong` pair has lost its row of lower mean score."""
    # Two rows of one group are in equally many pairs, so their sums compare as their means do.
    sums = np.bincount(pairs.ravel(), scores.repeat(2))
    is_out = np.zeros(len(sums), dtype=bool)
    for one, other in pairs[wrong]:
        if not (is_out[one] or is_out[other]):
            is_out[one if sums[one] < sums[other] else other] = True
    return np.asarray(~is_out[pairs].any(axis=1))


def _join_confirmed(groups: np.ndarray, confirmed: np.ndarray) -> None:
    """Join two groups, in place, wherever every pair between them is confirmed. That lists no unreviewed pair."""
    known = set(map(frozenset, confirmed.tolist()))
    for one, other in confirmed:
        if groups[one] != groups[other]:
            first, second = (np.flatnonzero(groups == groups[row]).tolist() for row in (one, other))
            if all(frozenset(pair) in known for pair in product(first, second)):
                groups[second] = groups[one]
