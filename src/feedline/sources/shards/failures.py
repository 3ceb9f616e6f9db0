"""What the errors of the stores' clients mean, since each client has its own."""

import contextlib
import email.utils
import errno
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from feedline.core.urls import redacted

_FAULTS_OF_THE_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO
LONGEST_WAIT = 600
"""Seconds, whatever a server asks for."""


def explained(error: BaseException, text: str, name: str, attempts: int) -> Exception:
    """A `ConnectionError` if another attempt may succeed. `text` is the URL, and `name` that without secrets."""
    status, _ = _reply(error)
    said = f"HTTP {status}" if status else str(error) or type(error).__name__
    said = redacted(said.replace(text, name)).rstrip(".")
    is_refused = isinstance(error, PermissionError) or "Credential" in type(error).__name__
    if status in (401, 403) or is_refused or said.startswith("Forbidden"):  # gcsfs gives only the word
        return PermissionError(
            f"Access to {name} was refused ({said}). Check the credentials, or sign the URL again."
        )
    if status == 407:
        return PermissionError(f"The proxy refused access to {name} ({said}). Check its credentials.")
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not _may_pass(status)):
        return FileNotFoundError(f"{name} does not exist.")
    if not _may_pass(status) and (status or isinstance(error, ValueError | TypeError)):
        return ValueError(f"Cannot ask for {name} ({said}). Check the URL.")
    if (number := getattr(error, "errno", None)) in _FAULTS_OF_THE_DISK and type(error) is OSError:
        return OSError(
            f"The cache on disk cannot take {name} ({os.strerror(number)}). Lower FEEDLINE_REMOTE_CACHE_BYTES, "
            "or set FEEDLINE_CACHE to another folder."
        )
    remedy = "Check the address and the network"
    if status == 429:
        remedy = "The server limits requests: sign in to it, or try later"
    return ConnectionError(f"Cannot reach {name} in {attempts} attempts ({said}). {remedy}.")


def wait_asked(error: BaseException) -> float:
    """Seconds, from `Retry-After`, or from the `RateLimit` that Hugging Face sends."""
    status, given = _reply(error)
    headers = {name.lower(): value for name, value in given.items()}
    after, seconds = headers.get("retry-after", "").strip(), 0.0
    if re.fullmatch(r"\d+(\.\d+)?", after):
        seconds = float(after)
    elif date := email.utils.parsedate_tz(after):
        with contextlib.suppress(ValueError, OverflowError):
            seconds = email.utils.mktime_tz(date) - time.time()
    elif status == 429 and (reset := re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))):
        seconds = float(reset[1])
    return min(seconds, LONGEST_WAIT)


def _may_pass(status: int | None) -> bool:
    return status is not None and (status >= 500 or status in (408, 429))


def _reply(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error."""
    for each in filter(None, (error, error.__cause__)):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore
            facts = response.get("ResponseMetadata", {})
            status, headers = facts.get("HTTPStatusCode"), facts.get("HTTPHeaders")
        elif response is not None:  # requests and httpx
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
        else:  # aiohttp and gcsfs. The cause of a reply that broke off has a `code` too
            status = each.status if hasattr(each, "status") else getattr(error, "code", None)
            headers = getattr(each, "headers", None)
        if isinstance(status, int) and 400 <= status < 600:
            return status, headers or {}
    return None, {}
