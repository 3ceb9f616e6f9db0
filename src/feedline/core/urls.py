"""Telling URLs from paths, and keeping their passwords and signatures out of what is shown or saved."""

import re

_SCHEME = re.compile(r"(\w+::)*[a-z][a-z0-9+._-]+://", re.IGNORECASE)
_PASSWORD = re.compile(r"^https?://[^/]*@|://[^/]*:[^/]*@", re.IGNORECASE)
_PLAIN_QUERY = re.compile(r"(download|dl|raw|alt|ref|revision|version(id)?|generation)(=|$)", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s=?/]+=\S*")


def is_url(path: object) -> bool:
    return isinstance(path, str) and _SCHEME.match(path) is not None


def holds_secret(url: str) -> bool:
    """Whether a URL has a password, or a query that may be a signature or a token."""
    address, _, query = url.partition("?")
    is_plain = not url.lower().startswith("http") or all(
        map(_PLAIN_QUERY.match, filter(None, query.split("&")))
    )
    return _PASSWORD.search(address) is not None or not is_plain


def redacted(text: str) -> str:
    """Without the password or the query of any URL in it."""
    return _SECRETS.sub("", text)


def refuse_url(path: object) -> None:
    """Raise if a path that must be local is a URL. As a path it would be quoted in errors, secrets and all."""
    if is_url(path):
        raise ValueError(
            f"{redacted(str(path))} is a URL, but this must be a path on this machine. Only Parquet, tar and "
            "MindRecord shards are read from URLs. Download or mount anything else"
        )
