"""Tells an answer that says nothing about a repository, such as a rate limit, from the Hub's refusal of a request."""

from json import JSONDecodeError

_PAGE = "a web page came in place of the Hub's answer"
_PAGE_CAUSES = "as from a proxy, a network's login or an outage"


def outage_behind(error: BaseException | None) -> str | None:
    """A clause that names the outage that led to an error of the Hub's client, or None if none did."""
    from huggingface_hub.errors import FileMetadataError

    while error is not None:
        if isinstance(error, FileMetadataError) or (isinstance(error, JSONDecodeError) and "<" in error.doc[:20]):
            return f"{_PAGE}, {_PAGE_CAUSES}"
        if (response := getattr(error, "response", None)) is not None:
            status = response.status_code
            if status == 429:
                return "the Hub's rate limit was reached (HTTP 429), which is higher after `hf auth login`"
            # The Hub gives its own refusals a code. A mirror says with a plain page that it lacks something.
            is_refusal = "X-Error-Code" in response.headers or status in (401, 404)
            if "html" in response.headers.get("Content-Type", "") and not is_refusal:
                return f"{_PAGE} (HTTP {status}), {_PAGE_CAUSES}"
            return f"the Hub is out of service (HTTP {status})" if status >= 500 else None
        error = error.__cause__ or error.__context__
    return None
