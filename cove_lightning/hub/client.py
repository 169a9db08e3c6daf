"""The calls to the Hub's client, which is slow to import."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    FileMetadataError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from cove_lightning.core import versions
from cove_lightning.core.warning_classes import warn
from cove_lightning.hub.outages import outage_behind
from cove_lightning.hub.remote import CARD, Push, check_repository

ATTEMPTS = 3
CONFLICTS = (409, 412)
_TRY_AGAIN = "It is safe to try again."
_CAUSES = {
    401: "the Hub did not accept the token. Run `hf auth login`, or set HF_TOKEN",
    403: "the token may not do this there. Use one with write access, or open a pull request",
    **dict.fromkeys(CONFLICTS, "the repository kept changing, and nothing was overwritten. Try again"),
}


def reader(repo_id: str, prefix: str, revision: str | None, token: str | None) -> Callable[[str], bytes]:
    """A function that reads files by name from under `prefix` in one commit of a repository."""
    api = HfApi(token=token)

    def read(name: str) -> bytes:
        nonlocal revision
        with _explained(f"{repo_id} is not a folder, and {prefix}{name} could not be read from the Hub"):
            cached = _cached_in_outage(api, repo_id, prefix + name, revision)
            path = cached or Path(api.hf_hub_download(repo_id, prefix + name, revision=revision))
        # The cache files a download under its commit. Later files must come from the same one.
        revision = path.parents[(prefix + name).count("/")].name
        return path.read_bytes()

    return read


def _cached_in_outage(api: HfApi, repo_id: str, name: str, revision: str | None) -> Path | None:
    """The cached file, if the Hub cannot say whether it has a newer one. The client would use it without a word."""
    cached = try_to_load_from_cache(repo_id, name, revision=revision)
    if not isinstance(cached, str) or re.fullmatch("[0-9a-f]{40}", revision or ""):
        return None
    try:
        url = hf_hub_url(repo_id, name, revision=revision, endpoint=api.endpoint)
        if api.get_hf_file_metadata(url=url).commit_hash is None:
            raise FileMetadataError(url)
    except Exception as error:  # any other failure is met again, and explained, by the download
        if outage := outage_behind(error):
            warn(f"{name} of {repo_id} is read from the cache, and may be out of date: {outage}.")
            return Path(cached)
    return None


def push(
    repo_id: str,
    files: Mapping[str, bytes],
    edit_card: Callable[[str, str], str],
    *,
    replaces: str | None = None,
    inspect: Mapping[str, Callable[[bytes], None]] | None = None,
    message: str,
    private: bool,
    create_pr: bool,
    dry_run: bool,
    token: str | None,
) -> Push:
    """Commit files and an edit of the card together, on top of the very commit whose card was read.

    Args:
        edit_card: From the present card and the repository's URL to the new card.
        replaces: A pattern for files of an earlier push, which are deleted unless they are sent again.
        inspect: For some paths, a function that is shown the file which this push is about to replace.
    """
    api = HfApi(token=token)
    check_repository(repo_id)
    url = f"{api.endpoint}/{repo_id}"
    attempts_left = ATTEMPTS
    with _explained(f"The push to {repo_id} failed"):
        while True:
            head, present, card = _read_head(api, repo_id, create=not dry_run, private=private)
            for path, look_at in (inspect or {}).items():
                if path in present:
                    look_at(Path(api.hf_hub_download(repo_id, path, revision=head)).read_bytes())
            contents = {**files, CARD: edit_card(card, url).encode()}
            if dry_run:
                return Push(None, contents)
            stale = [path for path in present if replaces and fnmatch(path, replaces) and path not in contents]
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(path, content) for path, content in contents.items()),
                *(CommitOperationDelete(path) for path in stale),
            ]
            try:
                commit = api.create_commit(
                    repo_id, operations, commit_message=message, parent_commit=head, create_pr=create_pr
                )
                return Push(commit.pr_url or commit.commit_url, contents)
            except HfHubHTTPError as error:
                attempts_left -= 1
                if error.response.status_code not in CONFLICTS or not attempts_left:
                    raise


def _read_head(api: HfApi, repo_id: str, *, create: bool, private: bool) -> tuple[str | None, list[str], str]:
    """The head commit, its files and its card."""
    try:
        info = api.model_info(repo_id)
    except RepositoryNotFoundError:
        if not create:
            return None, [], ""
        api.create_repo(repo_id, private=private, exist_ok=True)
        info = api.model_info(repo_id)
    try:
        card = Path(api.hf_hub_download(repo_id, CARD, revision=info.sha)).read_bytes().decode()
    except EntryNotFoundError as error:
        if not versions.is_absent_from_hub(error):
            raise
        card = ""
    return info.sha, [sibling.rfilename for sibling in info.siblings or []], card


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if outage := outage_behind(error):
            raise ConnectionError(f"{failure}: {outage}. Try again later.") from error
        if isinstance(error, (LocalEntryNotFoundError, *versions.hub_connection_errors())):
            cause = str(error.__cause__ or "") or error
            raise ConnectionError(f"{failure}: the connection broke ({cause}). {_TRY_AGAIN}") from error
        if not isinstance(error, HfHubHTTPError):
            raise
        status = error.response.status_code
        unknown = "there is no such repository or file, or it is private" if status == 404 else error.server_message
        raise OSError(f"{failure}: {_CAUSES.get(status) or unknown or 'the Hub refused'} (HTTP {status}).") from error
