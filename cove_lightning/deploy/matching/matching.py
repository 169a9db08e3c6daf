"""`Matching`: propose pairs, have a sample reviewed, and list those that keep a false discovery rate."""

import os
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from cove_lightning.core import hashing, options, packed_bits
from cove_lightning.core.chains import chain_numbers
from cove_lightning.core.rows import PROBE, REFERENCE, require_same_width
from cove_lightning.core.scoring import exact
from cove_lightning.core.scoring.scores import Score
from cove_lightning.core.warning_classes import GuaranteeWarning, InputWarning, warn
from cove_lightning.deploy import arguments
from cove_lightning.deploy.gallery.probes import Probes, embedded
from cove_lightning.deploy.matching import commitment, match_list
from cove_lightning.deploy.matching.commitment import Commitment
from cove_lightning.deploy.matching.match_list import MatchList
from cove_lightning.deploy.matching.proposing import propose
from cove_lightning.encoders.inputs.decoded import require_list
from cove_lightning.storage import folders


class Matching:
    """Lists the matches between two tables, or the duplicates in one, with a guaranteed share of wrong ones.

    That share is the false discovery rate (FDR). It needs no labels, only a person's answers for a random sample of the
    proposed pairs. The promise is fixed here, before any answer, and assumes nothing about the data.

    Args:
        probes: Embeddings of shape `(rows, width)`, what `load_embeddings` returns or, with `encoder`, a list of texts,
            paths or images. A row that is blank, unreadable or without a direction is never proposed.
        references: The other table, in the same forms. Without it, the duplicates among the probes are found.
        fdr: The share of the listed pairs that may be wrong, among those that nobody reviewed.
        confidence: Keep it for this one list with this probability, and not only on average.
        review_size: How many pairs a person will answer for. If there are fewer proposals, all are reviewed.
        seed: Picks those pairs.
        encoder: An `Encoder` for raw inputs.

    Raises:
        ValueError: If a table has no usable row, or the two were not embedded alike.

    Warns:
        GuaranteeWarning: If so many answers cannot reach the FDR, whatever they are.

    Example:
        >>> import torch
        >>> matching = Matching(torch.eye(100), torch.eye(100).roll(1, dims=0), review_size=30)
        >>> found = matching.decide([(probe + 1) % 100 == reference for probe, reference in matching.to_review])
        >>> len(found.pairs), int(found.reviewed.sum())
        (100, 30)
    """

    def __init__(
        self,
        probes: Any,
        references: Any = None,
        *,
        fdr: float = 0.05,
        confidence: float | None = None,
        review_size: int = 200,
        seed: int = 0,
        encoder: Any = None,
    ) -> None:
        fdr = options.share("fdr", fdr)
        confidence = None if confidence is None else options.share("confidence", confidence)
        review_size = options.whole("review_size", review_size, 1, options.MAX_REVIEWED)
        seed = options.whole("seed", seed, 0)
        arguments.common_encoder(encoder, probes=probes, references=references)
        tables = [_usable(probes, PROBE, encoder)]
        if references is not None:
            tables.append(_usable(references, REFERENCE, encoder))
        require_same_width([table.vectors for table in tables])
        found = propose([table.vectors.to(tables[0].vectors.device) for table in tables], seed)
        own, others = np.array(tables[0].places), np.array(tables[-1].places)
        candidates = np.full((len(tables[0].notes), found.candidates.shape[1]), -1)
        candidate_scores = np.zeros(candidates.shape)
        candidates[own], candidate_scores[own] = others[found.candidates], found.candidate_scores.round(6)
        keys = np.concatenate([hashing.row_keys(table.vectors.cpu().numpy()) for table in tables])
        self._fixed = Commitment(
            fdr=fdr,
            confidence=confidence,
            seed=seed,
            rows=[len(table.notes) for table in tables],
            content=sha256(keys.tobytes()).hexdigest(),
            proposals=list(zip(own[found.pairs[:, 0]].tolist(), others[found.pairs[:, 1]].tolist(), strict=True)),
            scores=found.scores.round(6).tolist(),
            sample=hashing.generator("review", seed).permutation(len(found.pairs))[:review_size].tolist(),
            candidates=candidates.T.tolist(),
            candidate_scores=candidate_scores.T.tolist(),
            left_out=[_left_out(table) for table in tables],
        ).sealed()
        if shortfall := match_list.shortfall_of(self._fixed.rule):
            warn(shortfall, GuaranteeWarning)

    @property
    def fdr(self) -> float:
        """The FDR that is kept. Like all that is fixed before the review, it cannot be changed."""
        return self._fixed.fdr

    @property
    def confidence(self) -> float | None:
        """The probability with which the FDR is kept, or None if it is kept on average."""
        return self._fixed.confidence

    @property
    def proposals(self) -> np.ndarray:
        """Of shape `(proposals, 2)`, best first: a probe's row and a reference's, or two rows of one table."""
        return np.array(self._fixed.proposals, dtype=np.int64).reshape(-1, 2)

    @property
    def to_review(self) -> np.ndarray:
        """Of shape `(answers, 2)`, the proposals that a person must answer for, in random order."""
        return self.proposals[self._fixed.sample]

    def decide(self, answers: Any) -> MatchList:
        """List the matches.

        Args:
            answers: For each pair of `to_review`, True or 1 if it is a match. Give False or 0 where you are unsure.

        Raises:
            ValueError: If an answer is missing. People skip the hard pairs, so the rest would be no random sample.
        """
        fixed, rule = self._fixed, self._fixed.rule
        places = np.array(fixed.sample, dtype=np.int64)
        right = _checked(answers, len(places))
        cut = rule.cut(places, ~right)
        is_listed = np.arange(rule.proposals) < cut
        is_listed[places] = right
        listed = np.flatnonzero(is_listed)
        pairs, reviewed = self.proposals[listed], np.isin(listed, places)
        one_table = len(fixed.rows) == 1
        passed = not reviewed.all() or rule.proposals == rule.reviewed
        return MatchList(
            pairs=pairs,
            scores=np.array(fixed.scores)[listed],
            reviewed=reviewed,
            groups=chain_numbers(pairs[:, 0], pairs[:, 1] + (0 if one_table else fixed.rows[0]), sum(fixed.rows)),
            cut=cut,
            promise=match_list.promise_of(rule, len(pairs), int(reviewed.sum()), one_table=one_table),
            advice="" if passed else match_list.why_none_pass(rule, ~right[np.argsort(places)]),
        )

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write matching.json into a folder, and return the folder. It holds row numbers and scores, and no inputs.

        Raises:
            FileExistsError: If the folder holds another matching, whose answers would then be lost.
        """
        content = self._fixed.to_json()

        def same(place: Path) -> list[str]:
            return [commitment.FILE] if folders.content_of(place / commitment.FILE) == content else []

        return folders.save(folder, {commitment.FILE: content}, same)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> Self:
        """Load what `save_pretrained` or `cove match` wrote. It raises `ValueError` if that was edited."""
        loaded = cls.__new__(cls)
        loaded._fixed = Commitment.load(folder)
        return loaded

    def __repr__(self) -> str:
        rule = self._fixed.rule
        return f"Matching({rule.proposals:,} proposals, {rule.reviewed:,} to review, fdr={self.fdr:g})"


def commitment_of(matching: Matching) -> Commitment:
    """What a matching has fixed, for the files of a job."""
    return matching._fixed


def _usable(given: Any, side: str, encoder: Any) -> Probes:
    """The quantised rows of one table that may be proposed, with a warning if some may not."""
    name = f"{side}s"
    is_raw = encoder is not None and not _holds_embeddings(given)
    if is_raw:
        require_list(given, name)
    matrix = given["embeddings"] if isinstance(given, Mapping) else given
    count = options.whole(f"The number of {name}", len(matrix), 1, options.MAX_MATCHED_ROWS)
    places: Any = range(count)
    if not is_raw:
        matrix, doubts = exact.as_matrix(matrix, name), arguments.doubts_of(given)
        packed_bits.warn_if_packed(matrix)
    else:
        matrix, doubts, places = embedded(encoder, given, 32, side)
    table = Probes.vetted(exact.quantise(matrix), Score(), doubts, places, count) if places else None
    if table is None or not table.places:
        raise ValueError(f"None of the {count:,} {name} can be matched: all are blank, unreadable, zero or not finite.")
    if left_out := _left_out(table):
        row, reason = next(iter(left_out.items()))
        warn(f"Of the {name}, {len(left_out):,} are never proposed, such as row {row} ({reason}).", InputWarning)
    return table


def _holds_embeddings(given: Any) -> bool:
    """Whether a table is a matrix of numbers or has one. A DataFrame beside an encoder may be a column of codes."""
    if isinstance(given, Mapping):
        return "embeddings" in given
    return isinstance(given, Tensor) or (
        isinstance(given, np.ndarray) and given.ndim == 2 and given.dtype.kind in "fiub"
    )


def _left_out(table: Probes) -> dict[int, str]:
    usable = set(table.places)
    return {row: note for row, note in enumerate(table.notes) if row not in usable}


def _checked(answers: Any, count: int) -> np.ndarray:
    given = answers.tolist() if hasattr(answers, "tolist") else list(answers)
    if len(given) != count:
        raise ValueError(f"Give an answer for each of the {count:,} pairs of `to_review`; found {len(given):,}.")
    # Text is refused, since "no" would count as true.
    if odd := [place for place, each in enumerate(given) if not (_is_number(each) and each in (0, 1))]:
        raise ValueError(
            f"Each answer is True or False, but {len(odd):,} are not, such as number {odd[0]}: {given[odd[0]]!r:.40}. "
            "Answer every pair, with False where you are unsure."
        )
    return np.array(list(map(bool, given)), dtype=bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0
