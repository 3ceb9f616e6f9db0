"""What a failed download leaves where data should be."""

from feedline.core.errors import DataError
from feedline.formats.mapping import Bytes


def refuse_failed_download(content: Bytes) -> None:
    start = content[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not len(content):
        raise DataError("it is empty. Download or copy it again")
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        raise DataError("it is an HTML or XML page, probably a server's error message. Download it again")
    if start.startswith(b"version https://git-lfs"):
        raise DataError("it is a Git LFS pointer. Fetch the data with `git lfs pull`")
