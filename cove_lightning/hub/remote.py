"""Repositories on the Hub: their names, what may be sent, and telling an outage from a refusal."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from json import JSONDecodeError
from typing import Any

from cove_lightning.overlap.record import ENTRIES

CARD = "README.md"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
GATED = "it is gated. Accept its terms or ask for access on {}, and then run `hf auth login` with that account"
_LONGEST_REASON = 500
_PAGE = "a web page came in place of the Hub's answer"
_PAGE_CAUSES = "as from a proxy, a network's login or an outage"


@dataclass(frozen=True)
class Push:
    """What `publish` and `push_to_hub` return.

    Attributes:
        url: The URL of the commit or the pull request, or None after a dry run.
        files: The content of each file, by its path in the repository. Weights are read only when asked for.
        sizes: The size of each file in bytes.
        deleted: The files of earlier pushes that this one removes.
    """

    url: str | None
    files: Mapping[str, bytes] = field(repr=False)
    sizes: dict[str, int] = field(repr=False)
    deleted: list[str] = field(repr=False)


def check_repository(repo_id: str) -> str:
    """`repo_id`, if it has the form of one."""
    if not isinstance(repo_id, str) or not REPOSITORY.fullmatch(repo_id):
        raise ValueError(f"A Hub repository is named owner/name, found {repo_id!r}.")
    return repo_id


def without_local_names(source: Any) -> Any:
    """A description of an encoder or of data, in which whatever lies on the user's disk has no name.

    The hashes of the identities that trained an encoder are left out too.
    """
    if not isinstance(source, dict):
        return source
    return {key: without_local_names(value) for key, value in source.items() if key not in ENTRIES} | (
        {"name": None} if source.get("local") else {}
    )


def outage_behind(error: BaseException | None) -> str | None:
    """A clause that names the outage that led to an error of the Hub's client, or None if none did."""
    from huggingface_hub.errors import FileMetadataError

    while error is not None:
        if isinstance(error, FileMetadataError) or (isinstance(error, JSONDecodeError) and "<" in error.doc[:20]):
            return f"{_PAGE}, {_PAGE_CAUSES}"
        if (response := getattr(error, "response", None)) is not None:
            status = response.status_code
            if status in (402, 429):  # commits and downloads have allowances too, which only the Hub's words name
                limit = "the Hub's rate limit" if status == 429 else "an allowance on the Hub"
                hint = ", which is higher after `hf auth login`" if status == 429 else ""
                return f"{limit} was reached (HTTP {status}){_quoted_reason(error) or hint}"
            # The Hub gives its own refusals a code. A mirror says with a plain page that it lacks something.
            is_refusal = "X-Error-Code" in response.headers or status in (401, 404)
            if "html" in response.headers.get("Content-Type", "") and not is_refusal:
                return f"{_PAGE} (HTTP {status}), {_PAGE_CAUSES}"
            return f"the Hub is out of service (HTTP {status})" if status >= 500 else None
        error = error.__cause__ or error.__context__
    return None


def answer_behind(error: BaseException | None) -> Any:
    """The Hub's HTTP error that led to an error, or None. The client and `datasets` wrap it in errors of their own."""
    from huggingface_hub.errors import HfHubHTTPError

    # Before 1.0 the client's error for a file that it could not fetch is an HTTP error too, without a response.
    while error is not None and not (isinstance(error, HfHubHTTPError) and error.response is not None):
        error = error.__cause__ or error.__context__
    return error


def refusal_behind(error: BaseException, page: str = "its page") -> str | None:
    """A clause that says why the Hub refused and what to do, or None if no answer of the Hub led to the error."""
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    if (answer := answer_behind(error)) is None:
        return None
    status = answer.response.status_code
    if isinstance(answer, GatedRepoError):
        return GATED.format(page)
    if isinstance(answer, RevisionNotFoundError):
        return "the repository has no such branch, tag or commit. Check the revision"
    # To someone who is not logged in, the Hub answers 401 for a repository that does not exist.
    if status == 404 or (status == 401 and answer.response.request.method != "POST"):
        return (
            f"there is no such repository or file, or it is private (HTTP {status}). Check the name and the revision; "
            "for a private one, or if your token has expired, run `hf auth login`"
        )
    if status == 401:
        return "the Hub did not accept the token (HTTP 401). Run `hf auth login`, or set HF_TOKEN"
    hint = ". Check that your account and token have permission" if status == 403 else ""
    return f"the Hub refused (HTTP {status}){_quoted_reason(answer) or hint}"


def _quoted_reason(error: BaseException) -> str:
    """The Hub's own reason, to follow a clause, or the empty string. It is one line, whatever the server sent."""
    words = " ".join(str(getattr(error, "server_message", None) or "").split())
    return f', and it says "{words[:_LONGEST_REASON].rstrip(".")}"' if words else ""
