"""A model's files, in a folder or at one commit on the Hub. A file that was never fetched is not taken for absent."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from cove_lightning.hub.fetching import similar_path
from cove_lightning.hub.remote import answer_behind, outage_behind, refusal_behind
from cove_lightning.storage import files

_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass
class Repository:
    """The files of one model.

    Attributes:
        names: Its files, if they could be listed. The Hub's list is kept beside the files, for use offline.
        outage: What kept the Hub from listing them, if that was a rate limit or the like.
        unknown: The files that were asked for offline and without such a list, and that may or may not exist.
    """

    location: str
    revision: str | None = None
    commit: str | None = None
    names: list[str] | None = None
    offline: bool = False
    outage: str | None = None
    unknown: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, location: str, revision: str | None = None) -> "Repository":
        """A folder, or else a Hub repository."""
        if Path(location).is_dir():
            return cls(location, names=sorted(path.name for path in Path(location).iterdir() if path.is_file()))
        repository = cls(location, revision, commit=revision if _COMMIT.fullmatch(revision or "") else None)
        if not repository._recall_names():
            repository._ask_for_names()
        return repository

    @property
    def is_folder(self) -> bool:
        """Whether it is the user's own folder."""
        return Path(self.location).is_dir()

    def find(self, name: str) -> Path | None:
        """A file, fetched if need be, or None if the model has none of that name."""
        if self.is_folder:
            return path if (path := Path(self.location, name)).is_file() else None
        if self.names is not None and name not in self.names:
            return None
        try:
            path = self._download(name, self.commit or self.revision)
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
            if self.names is None and self._is_absent(name, error):
                return None
            if cause := self._cause(error):
                raise ValueError(
                    f"{self._if_meant_as_folder}{name} of {self.location} could not be fetched: {cause}."
                ) from error
            if self.commit is None:
                raise self.not_found() from error
            if self.names is None and self.offline:
                self.unknown.add(name)
                return None
            raise ValueError(
                f"{name} of {self.location} is not in the cache and could not be fetched, and the model could embed "
                "differently without it. Load it once with a connection; for a private model, run `hf auth login`."
            ) from error
        self.commit = self.commit or path.parents[name.count("/")].name
        return path

    def first(self, *names: str) -> Path | None:
        """The first of these files that the model has."""
        return next(filter(None, map(self.find, names)), None)

    def settings(self, name: str, kind: type = dict) -> Any:
        """The content of a JSON file, which is empty if the model has none of that name."""
        path = self.find(name)
        try:
            return kind(json.loads(path.read_bytes())) if path else kind()
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} in {self.location} is damaged: {error}. Save or download the model again."
            ) from None

    def listed(self, pattern: str, folder: str = "") -> list[str]:
        """The files directly in one folder whose whole name matches, as far as they are listed."""
        paths = map(PurePosixPath, self.names or ())
        return [
            str(path) for path in paths if path.parent == PurePosixPath(folder) and re.fullmatch(pattern, path.name)
        ]

    def not_found(self) -> ValueError:
        """The error for a name that leads nowhere."""
        at = f" at the revision {self.revision}" if self.revision else ""
        start = (
            f"{self._if_meant_as_folder}And" if self._if_meant_as_folder else f"{self.location} is not a folder, and"
        )
        advice = "The Hub was not reached" if self.offline else "For a private model, run `hf auth login`"
        return ValueError(f"{start} no such model could be fetched from the Hub{at}. Check the name. {advice}.")

    @property
    def _if_meant_as_folder(self) -> str:
        """A message's first sentences, where a name that the Hub has never served looks like a mistyped folder."""
        path = Path(self.location)
        looks_local = (path.parent != Path() and path.parent.is_dir()) or similar_path(path)
        return f"{no_folder(self.location)} " if looks_local and self.commit is None else ""

    def _cause(self, error: Exception) -> str | None:
        """Why the Hub did not serve a file that may exist, and what to do."""
        is_gated = isinstance(answer_behind(error), GatedRepoError)
        if not is_gated and (outage := outage_behind(error) or self.outage):
            return f"{outage}. Try again later"
        page = f"{constants.ENDPOINT}/{self.location}"
        return refusal_behind(error, page) if is_gated or _status(error) == 403 else None

    @property
    def _cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.location.split("/")]))

    def _download(self, name: str, revision: str | None) -> Path:
        return Path(HfApi().hf_hub_download(self.location, name, revision=revision, local_files_only=self.offline))

    def _recall_names(self) -> bool:
        with suppress(OSError, ValueError):
            self.names = json.loads((self._cache / "cove-listings" / f"{self.commit}.json").read_bytes())
        return self.names is not None

    def _ask_for_names(self) -> None:
        try:
            info = HfApi().model_info(self.location, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except HFValidationError as error:
            raise self.not_found() from error
        except Exception as error:  # each release of the client has its own errors for a missing connection
            self.outage, asked = outage_behind(error), self.commit
            self.offline = not isinstance(error, HfHubHTTPError)
            with suppress(OSError):
                self.commit = asked or (self._cache / "refs" / (self.revision or "main")).read_text()
            # A mirror may serve files and no lists, so a refusal still leaves each file to be asked for.
            if not self._recall_names() and not self.offline:
                self.commit = asked
            return
        self.commit, self.names = info.sha, sorted(each.rfilename for each in info.siblings or ()) or None
        if not self.names:
            return
        # Only a download by the branch's name tells the cache which commit that name stands for.
        with suppress(OSError, EntryNotFoundError, HfHubHTTPError):
            self._download(min(self.names, key=_likely_size), self.revision)
            files.write_files(self._cache / "cove-listings", {f"{self.commit}.json": json.dumps(self.names).encode()})

    def _is_absent(self, name: str, error: Exception) -> bool:
        if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError | HFValidationError):
            return False
        # Mirrors of the Hub answer with a bare 404, and the cache remembers the Hub's own.
        return _status(error) == 404 or (
            self.commit is not None and try_to_load_from_cache(self.location, name, revision=self.commit) is not None
        )


def no_folder(name: str) -> str:
    """The message for a folder that does not exist, with the one beside it that may have been meant."""
    similar = similar_path(Path(name).expanduser())
    return f"There is no folder {name}." + (f" Did you mean {similar}?" if similar else "")


def _status(error: BaseException) -> int | None:
    return answer.response.status_code if (answer := answer_behind(error)) else None


def _likely_size(name: str) -> tuple[bool, ...]:
    return name != "config.json", not name.endswith("config.json"), not name.endswith((".json", ".yaml", ".md"))
