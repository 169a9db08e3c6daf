"""The trial lists of VoxCeleb, Kaldi and LFW, and the samples that they name."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cove_lightning.core.labels import factorise, tidy_label
from cove_lightning.data import reading
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.schema import modality_of_file
from cove_lightning.data.source import Source
from cove_lightning.data.tables import text_tables
from cove_lightning.data.tables.table_files import tidy_path

# Published lists have a few wrong labels. More than this share means that the identities were read wrongly.
MOST_CONTRADICTED = 0.01
_Trial = tuple[str, str, bool]
_FORMS = (
    'A line is "1 first second" or "0 first second" as in VoxCeleb; "first second target" or "first second nontarget" '
    "as in Kaldi, or with tgt and imp or 1 and 0 in their place; or as in LFW's pairs.txt with its line of counts."
)
_TARGET = {"target": True, "nontarget": False, "tgt": True, "imp": False, "1": True, "0": False}


@dataclass(frozen=True)
class ListedNames:
    """A list's distinct `names`, each trial's two among them in `pairs`, whether they match, and perhaps its fold."""

    path: Path
    names: list[str]
    pairs: np.ndarray
    same: np.ndarray
    folds: np.ndarray | None
    lines: list[int]

    def rows_among(self, samples: Sequence[str], source: object) -> np.ndarray:
        """Each trial's two rows. A name may leave out a sample's outer folders and suffix, and have - for /."""
        exact, loose = defaultdict(list), defaultdict(list)
        for row, sample in enumerate(samples):
            exact[sample].append(row)
        for row, sample in enumerate(samples) if any(name not in exact for name in self.names) else ():
            parts = _parts(sample)
            for start in range(len(parts)):
                loose["-".join(parts[start:])].append(row)
        found = [exact.get(name) or loose.get("-".join(_parts(name)), []) for name in self.names]
        if absent := [index for index, rows in enumerate(found) if not rows]:
            raise ValueError(
                f"Samples that {self.path} names and {source} lacks: {len(absent):,} of {len(found):,}, such as "
                f"{self._where(absent[0])}. Its own are called as {samples[0]!r} is. Published figures need every "
                "trial, so give data that has them all."
            )
        if doubtful := [index for index, rows in enumerate(found) if rows[1:]]:
            one, other = (samples[row] for row in found[doubtful[0]][:2])
            raise ValueError(
                f"In {self.path}, {self._where(doubtful[0])} may be {one!r} or {other!r} of {source}. Give each sample "
                "its own name, and list that whole."
            )
        return np.array([rows[0] for rows in found])[self.pairs]

    def among(self, source: Source) -> tuple[Any, ...]:
        """The `trials` of `evaluate`, on the rows of a source that could be read."""
        pairs = self.rows_among(source.labels["sample_ids"], f"what could be read of {source.name}")
        return *pairs.T, self.same, self.folds

    def contradictions(self, source: Source) -> list[str]:
        """A warning if a few trials contradict the identities of a source, and an error if many do."""
        if (identities := source.labels.get("identities")) is None:
            return []
        pairs = self.rows_among(source.labels["sample_ids"], source.name)
        agree = np.array([identities[first] == identities[second] for first, second in pairs.tolist()])
        if not len(wrong := np.flatnonzero(agree != self.same)):
            return []
        text = (
            f"Trials of {self.path} that contradict the identities of {source.name}: {len(wrong):,} of "
            f"{len(pairs):,}, the first on line {self.lines[wrong[0]]}."
        )
        if len(wrong) > max(1, MOST_CONTRADICTED * len(pairs)):
            raise ValueError(
                f"{text} Check the labels; a folder given as `data` must be the one that holds the identities' folders."
            )
        return [f"{text} The list's figures follow the list, and all others the identities."]

    def _where(self, name: int) -> str:
        return f"{self.names[name]!r} on line {self.lines[int(np.argmax((self.pairs == name).any(axis=1)))]}"


def _parts(name: str) -> list[str]:
    path = tidy_path(name)
    return (path.rpartition(".")[0] if modality_of_file(path) else path).split("/")


def read_with_trials(
    name: str | os.PathLike[str], trials: str | os.PathLike[str], choices: Choices, *, warns: bool = True
) -> Source:
    """The identities of a source that a trial list names or, where those are not known, only its samples."""
    if limit := next(iter(choices.limits), None):
        raise ValueError(f"`{limit}` would leave out samples that `trials` names. Leave it out.")
    listed = read_trials(Path(trials).expanduser(), choices.encoding)
    # Ignored identities stay in the listed trials, and the evaluation leaves them out of all else.
    source = reading.open_source(name, choices, Naming.ANY, warns=warns)
    reading.selected(source, choices)
    if not source.ids:
        raise ValueError(f"{name} has no names for `trials` to refer to. Give its rows a column sample_id.")
    listed.contradictions(source)
    owners = source.labels.get("identities") or source.labels["sample_ids"]
    behind = {owners[row] for row in np.unique(listed.rows_among(source.labels["sample_ids"], name)).tolist()}
    rows = [row for row, owner in enumerate(owners) if owner in behind]
    about = {"trials": {"name": os.fspath(trials), "local": True}, "unlisted": len(source) - len(rows)}
    return replace(source.take(rows), trials=listed, description=source.description | about)


def read_trials(path: Path, encoding: str) -> ListedNames:
    """A list in any of the three forms."""
    if path.is_dir() or not path.exists():
        raise ValueError(f"`trials` is {path}, but must be a file that exists.")
    lines = {
        number: words
        for number, line in enumerate(text_tables.plain_lines(path, encoding), 1)
        # Only between tabs can a name hold spaces.
        if (words := list(filter(None, map(tidy_label, line.split("\t" if line.count("\t") > 1 else None)))))
    }
    if not lines:
        raise ValueError(f"{path} is empty. {_FORMS}")
    first, counts = lines[min(lines)], []
    if len(first) < 3 and all(word.isdecimal() for word in first):
        counts = list(map(int, lines.pop(min(lines))))
    parse = _lfw if counts else _form_of(list(lines.values()), path)
    trials = []
    for number, words in lines.items():
        if (trial := parse(words)) is None:
            raise ValueError(f"{path}, line {number}: found {' '.join(words)!r:.100}. {_FORMS} All must be alike.")
        trials.append(trial)
    if counts and len(trials) != (promised := 2 * int(np.prod(counts))):
        raise ValueError(
            f"{path} promises {promised:,} pairs in its first line, but has {len(trials):,}. Fetch it again."
        )
    same = np.array([each[2] for each in trials], dtype=bool)
    if same.all() or not same.any():
        raise ValueError(
            f"{path} needs matches and other pairs; {same.sum():,} of its {len(same):,} trials are matches."
        )
    names, codes = factorise(name for each in trials for name in each[:2])
    folds = np.arange(len(same)) // (2 * counts[1]) if counts[1:] and counts[0] > 1 else None
    return ListedNames(path, names, codes.reshape(-1, 2), same, folds, list(lines))


def _form_of(lines: list[list[str]], path: Path) -> Callable[[list[str]], _Trial | None]:
    """The form that fits more lines. One line cannot tell, since a sample may be called 0 or 1."""
    label_first = sum(_voxceleb(words) is not None for words in lines)
    label_last = sum(_kaldi(words) is not None for words in lines)
    if label_first != label_last:
        return _voxceleb if label_first > label_last else _kaldi
    if not lines[0][-1].isdecimal():
        return _kaldi
    if label_first == len(lines):
        raise ValueError(
            f"Both the first and the last column of {path} hold only 0 and 1, so either may be the label. Put the "
            "label last, as target or nontarget."
        )
    return _voxceleb


def _voxceleb(words: list[str]) -> _Trial | None:
    return (words[1], words[2], words[0] == "1") if len(words) == 3 and words[0] in ("0", "1") else None


def _kaldi(words: list[str]) -> _Trial | None:
    """The enrolment comes first there, and is the reference."""
    return (words[1], words[0], _TARGET[words[2].lower()]) if len(words) == 3 and words[2].lower() in _TARGET else None


def _lfw(words: list[str]) -> _Trial | None:
    cells = [*words[:2], words[0], words[2]] if len(words) == 3 else words
    if len(cells) != 4 or not (cells[1].isdecimal() and cells[3].isdecimal()):
        return None
    first, second = (f"{name}_{int(number):04}" for name, number in (cells[:2], cells[2:]))
    return first, second, len(words) == 3
