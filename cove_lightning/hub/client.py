"""The calls to the Hub's client, which is slow to import."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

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
from cove_lightning.hub.remote import CARD, Push, check_repository, outage_behind, refusal_behind

ATTEMPTS = 3
CONFLICTS = (409, 412)
_TRY_AGAIN = "It is safe to try again."


def reader(
    repo_id: str, prefix: str, revision: str | None, token: str | None, *, must_be_latest: bool, not_here: str
) -> Callable[[str], bytes]:
    """A function that reads files by name from under `prefix` in one commit of a repository.

    Args:
        must_be_latest: During an outage, refuse a cached copy unless `revision` or offline mode asks for it.
        not_here: How an error starts, which says that the name is no folder either.
    """
    api = HfApi(token=token)

    def read(name: str) -> bytes:
        nonlocal revision
        with _explained(f"{not_here}, and {prefix}{name} could not be read from the Hub"):
            path, doubt = _fetched_or_cached(api, repo_id, prefix + name, revision)
        if doubt and must_be_latest and revision is None:
            raise ValueError(
                f"The cached {name} of {repo_id} may be out of date: {doubt}. It could accept someone whom the latest "
                "one rejects. Try again later or, to use it anyway, set HF_HUB_OFFLINE=1 or give a revision."
            )
        if doubt:
            warn(f"{prefix}{name} of {repo_id} is read from the cache, and may be out of date: {doubt}.")
        # The cache files a download under its commit. Later files must come from the same one.
        revision = _commit_of(path, prefix + name)
        return path.read_bytes()

    return read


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
    files: Mapping[str, bytes],
    edit_card: Callable[[str, str], str],
    *,
    replaces: str | None = None,
    inspect: Mapping[str, Callable[[bytes], None]] | None = None,
    message: str,
    private: bool,
    confidential: bool = False,
    create_pr: bool,
    dry_run: bool,
    token: str | None,
) -> Push:
    """Commit files and an edit of the card together, on top of the very commit whose card was read.

    Args:
        edit_card: From the present card and the repository's URL to the new card.
        replaces: A pattern for files of an earlier push, which are deleted unless they are sent again.
        inspect: By path, a function that checks the file which this push is about to replace.
        confidential: The files are not for everyone, so `private` also refuses a repository that is public already.
    """
    api = HfApi(token=token)
    check_repository(repo_id)
    url = f"{api.endpoint}/{repo_id}"
    attempts_left = ATTEMPTS
    with _explained(f"The push to {repo_id} failed"):
        while True:
            head, present, card, is_public = _read_head(api, repo_id, create=not dry_run, private=private)
            if confidential and private and is_public:
                raise ValueError(
                    f"{repo_id} is public, so anyone could read the embeddings and names in this push. Push to a "
                    "private repository or, to publish them, set private=False (--public)."
                )
            for path, look_at in (inspect or {}).items():
                if path in present:
                    look_at(Path(api.hf_hub_download(repo_id, path, revision=head)).read_bytes())
            contents = {**files, CARD: edit_card(card, url).encode()}
            if dry_run:
                return Push(None, contents)
            stale = [path for path in present if replaces and fnmatch(path, replaces) and path not in contents]
            additions = [CommitOperationAdd(path, content) for path, content in contents.items()]
            _upload(api, repo_id, additions, create_pr)
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *additions,
                *map(CommitOperationDelete, stale),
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


def _upload(api: HfApi, repo_id: str, additions: list[CommitOperationAdd], create_pr: bool) -> None:
    """Send the large files ahead of their commit, and refuse one that the commit would leave out in silence."""
    api.preupload_lfs_files(repo_id, additions, create_pr=create_pr, free_memory=False)
    # The client has no public name for the Hub's answer.
    if ignored := [each.path_in_repo for each in additions if each._should_ignore]:
        raise ValueError(
            f"The .gitignore of {repo_id} makes the Hub ignore {', '.join(ignored)}, so nothing was committed. Remove "
            "the lines that match them, or push to another repository."
        )


def _read_head(api: HfApi, repo_id: str, *, create: bool, private: bool) -> tuple[str | None, list[str], str, bool]:
    """The head commit, its files, its card, and whether the repository may be public."""
    try:
        info = api.model_info(repo_id)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        info = None
    if info is None:
        if not create:
            return None, [], "", not private
        api.create_repo(repo_id, private=private, exist_ok=True)
        info = api.model_info(repo_id)
    try:
        card = Path(api.hf_hub_download(repo_id, CARD, revision=info.sha)).read_bytes().decode()
    except EntryNotFoundError as error:
        if not versions.is_absent_from_hub(error):
            raise
        card = ""
    return info.sha, [sibling.rfilename for sibling in info.siblings or []], card, not info.private


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if outage := outage_behind(error):
            raise ConnectionError(f"{failure}: {outage}. Try again later.") from error
        if isinstance(error, HfHubHTTPError) and error.response.status_code in CONFLICTS:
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
