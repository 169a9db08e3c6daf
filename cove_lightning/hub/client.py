"""The calls to the Hub's client, which is slow to import."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    FileMetadataError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from cove_lightning.core import versions
from cove_lightning.core.warning_classes import warn
from cove_lightning.hub.drafts import Draft, Part, SentFiles
from cove_lightning.hub.remote import CARD, Push, check_repository, outage_behind, refusal_behind

ATTEMPTS = 3
CONFLICTS = (409, 412)
_TRY_AGAIN = "It is safe to try again."


@dataclass
class Reader:
    """Reads files by their paths, all from the commit that the first came from.

    Attributes:
        revision: What was asked for, and after the first file its commit.
        must_be_latest: During an outage, refuse a cached copy unless `revision` or offline mode asks for it.
        not_here: How an error starts, which says that the name is no folder either.
    """

    repo_id: str
    revision: str | None
    token: str | None
    must_be_latest: bool
    not_here: str

    def read(self, name: str) -> bytes:
        """Return a file's content."""
        with _explained(f"{self.not_here}, and {name} could not be read from the Hub"):
            path, doubt = _fetched_or_cached(HfApi(token=self.token), self.repo_id, name, self.revision)
        if doubt and self.must_be_latest and self.revision is None:
            raise ValueError(
                f"The cached {name} of {self.repo_id} may be out of date: {doubt}. It could accept someone whom the "
                "latest one rejects. Try again later or, to use it anyway, set HF_HUB_OFFLINE=1 or give a revision."
            )
        if doubt:
            warn(f"{name} of {self.repo_id} is read from the cache, and may be out of date: {doubt}.")
        self.revision = _commit_of(path, name)  # the cache files a download under its commit
        return path.read_bytes()

    def names(self) -> list[str]:
        """Return the repository's files, or none if the Hub does not list them."""
        with suppress(Exception):
            info = HfApi(token=self.token).model_info(self.repo_id, revision=self.revision)
            return [sibling.rfilename for sibling in info.siblings or ()]
        return []

    @property
    def place(self) -> dict[str, Any]:
        """Where the files came from, as an encoder's description names a place."""
        return {"name": self.repo_id, "local": False, "commit": self.revision}


def _fetched_or_cached(api: HfApi, repo_id: str, name: str, revision: str | None) -> tuple[Path, str | None]:
    """A file and, if it is a cached one that the Hub could not vouch for, why not.

    After any failure, even a refusal, the client would use its cache without a word. So the Hub is asked first.
    """
    cached, head = try_to_load_from_cache(repo_id, name, revision=revision), None
    if isinstance(cached, str) and not constants.HF_HUB_OFFLINE and not re.fullmatch("[0-9a-f]{40}", revision or ""):
        url = hf_hub_url(repo_id, name, revision=revision, endpoint=api.endpoint)
        try:
            if (head := api.get_hf_file_metadata(url=url).commit_hash) is None:
                raise FileMetadataError(url)
        except versions.hub_connection_errors():
            return Path(cached), "the Hub cannot be reached"
        except Exception as error:
            if outage := outage_behind(error):
                return Path(cached), outage
            raise
    # Only a download by a branch's name tells the cache which commit that name stands for.
    path = Path(api.hf_hub_download(repo_id, name, revision=revision))
    if head not in (None, _commit_of(path, name)):
        path = Path(api.hf_hub_download(repo_id, name, revision=head))
    return path, None


def _commit_of(cached: Path, name: str) -> str:
    return cached.parents[name.count("/")].name


def push(
    repo_id: str,
    parts: Sequence[Part],
    message: str,
    *,
    private: bool,
    create_pr: bool,
    dry_run: bool,
    token: str | None,
) -> Push:
    """Commit what the parts add to a draft, on top of the very commit that they saw. A failure changes nothing."""
    api = HfApi(token=token)
    check_repository(repo_id)
    attempts_left = ATTEMPTS
    with _explained(f"The push to {repo_id} failed"), ExitStack() as undoing:
        while True:
            head, draft = _read_head(api, repo_id, private)
            for part in parts:
                part(draft)
            contents = {**draft.files, CARD: draft.card.encode()}
            sent = SentFiles(contents)
            result = Push(None, sent, sent.sizes(), sorted(draft.deleted))
            if dry_run:
                return result
            if head is None:
                head = _create(api, repo_id, private, undoing)
                if head is None:  # someone else has just made it
                    continue
            additions = [CommitOperationAdd(path, content) for path, content in contents.items()]
            _upload(api, repo_id, additions, create_pr)
            operations: list[Any] = [*additions, *map(CommitOperationDelete, result.deleted)]
            try:
                commit = api.create_commit(
                    repo_id, operations, commit_message=message, parent_commit=head, create_pr=create_pr
                )
            except HfHubHTTPError as error:
                attempts_left -= 1
                if error.response.status_code not in CONFLICTS or not attempts_left:
                    raise
            else:
                undoing.pop_all()
                return replace(result, url=commit.pr_url or commit.commit_url)


def _create(api: HfApi, repo_id: str, private: bool, undoing: ExitStack) -> str | None:
    """Create a repository and return its first commit, or None if it exists. `undoing` deletes it while it is empty."""
    try:
        api.create_repo(repo_id, private=private)
    except HfHubHTTPError as error:
        if error.response.status_code != CONFLICTS[0]:
            raise
        api.model_info(repo_id)  # it may be one that this token cannot see
        return None
    first = api.model_info(repo_id)

    def delete_if_untouched() -> None:
        with suppress(Exception):  # the push's own error says more
            now = api.model_info(repo_id)
            if now.sha == first.sha and {each.rfilename for each in now.siblings or ()} <= {".gitattributes"}:
                api.delete_repo(repo_id)

    undoing.callback(delete_if_untouched)
    return first.sha


def _upload(api: HfApi, repo_id: str, additions: list[CommitOperationAdd], create_pr: bool) -> None:
    """Send the large files ahead of their commit, and refuse one that the commit would leave out in silence."""
    api.preupload_lfs_files(repo_id, additions, create_pr=create_pr, free_memory=False)
    # The client has no public name for the Hub's answer.
    if ignored := [each.path_in_repo for each in additions if each._should_ignore]:
        raise ValueError(
            f"The .gitignore of {repo_id} makes the Hub ignore {', '.join(ignored)}, so nothing was committed. Remove "
            "the lines that match them, or push to another repository."
        )


def _read_head(api: HfApi, repo_id: str, private: bool) -> tuple[str | None, Draft]:
    """Return the head commit and an empty draft on top of it. The commit is None if there is no repository yet."""
    url = f"{api.endpoint}/{repo_id}"
    try:
        info = api.model_info(repo_id)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        return None, Draft(repo_id, url, not private, [], "", lambda name: b"")

    def fetch(name: str) -> bytes:
        return Path(api.hf_hub_download(repo_id, name, revision=info.sha)).read_bytes()

    try:
        card = fetch(CARD).decode()
    except EntryNotFoundError as error:
        if not versions.is_absent_from_hub(error):
            raise
        card = ""
    present = [sibling.rfilename for sibling in info.siblings or []]
    return info.sha, Draft(repo_id, url, not info.private, present, card, fetch)


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if outage := outage_behind(error):
            raise ConnectionError(f"{failure}: {outage}. Try again later.") from error
        if isinstance(error, HfHubHTTPError) and error.response is not None and error.response.status_code in CONFLICTS:
            raise OSError(
                f"{failure}: the repository kept changing, and nothing was overwritten. Try again."
            ) from error
        if refusal := refusal_behind(error):
            raise OSError(f"{failure}: {refusal}.") from error
        if isinstance(error, LocalEntryNotFoundError) and constants.HF_HUB_OFFLINE:
            raise ConnectionError(f"{failure}: it is not in the cache, and HF_HUB_OFFLINE is set.") from error
        if isinstance(error, (LocalEntryNotFoundError, *versions.hub_connection_errors())):
            cause = str(error.__cause__ or "") or error
            raise ConnectionError(f"{failure}: the connection broke ({cause}). {_TRY_AGAIN}") from error
        raise
