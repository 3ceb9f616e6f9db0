"""Telling a JPEG that has lost data from one that is only untidy.

libjpeg reports just its first complaint. So it is shown the file again without the flaws that cost no pixel.
"""

import io
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from feedline.core.errors import DataError

END = b"\xff\xd9"
DAMAGE_REMEDY = "Replace the file, leave it out, or take it as it is with T.Decode(strict=False)."

_MOST_STRAY_BYTES = 64  # that an encoder may plausibly leave after a scan
_START = b"\xff\xd8"
_SOS, _EOI = 0xDA, 0xD9
_SEQUENTIAL, _PROGRESSIVE = {0xC0, 0xC1, 0xC9}, {0xC2, 0xCA}
_METADATA = {*range(0xE0, 0xF0), 0xFE}
_EXIF = 0xE1

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # not an escape, a restart or filling
_LOST_DATA = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST|progression", re.I)
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes")


class _Segment(NamedTuple):
    marker: int
    head: bytes
    """From the marker, as far as its length says."""
    rest: bytes
    """Up to the next marker: a scan's data, or else stray bytes."""


def flaw_in(content: bytes, space: str) -> str | None:
    """What may be harmless in a JPEG that libjpeg complains of. What cannot be is a `DataError`."""
    segments = [*_segments(content)]
    body, ended = _tidied(segments), bool(segments) and segments[-1].marker == _EOI
    if not ended and not (content.endswith(b"\0") and _has_every_scan(segments)):
        raise _damaged("it has no end marker")
    # Zeros are padding if the scan is whole without them. Else they may stand where data was lost.
    bare = body.rstrip(b"\0")
    bare += b"\0" * bare.endswith(b"\xff")
    complaint = _complaint(bare, space)
    if complaint and _LOST_DATA.search(complaint) and bare != body:
        complaint = _complaint(body if ended else body[: -len(END)], space)
    if complaint:
        stray = _STRAY_BYTES.search(complaint)
        if not stray or int(stray[1]) > _MOST_STRAY_BYTES:
            raise _damaged(complaint)
    elif count := sum(len(each.rest.rstrip(b"\xff")) for each in segments if each.marker != _SOS):
        complaint = f"{count:,} stray bytes between its headers"
    return complaint and (
        f"the image may be damaged ({complaint}). If it looks right, this is only padding, and "
        "T.Decode(strict=False) takes it with no warning."
    )


def without_metadata(content: bytes) -> bytes:
    """Its EXIF stays, for the orientation."""
    kept = (each for each in _segments(content) if each.marker not in _METADATA - {_EXIF})
    return _START + b"".join(each.head + each.rest for each in kept)


def _damaged(cause: str) -> DataError:
    return DataError(f"the image is truncated or damaged ({cause}). {DAMAGE_REMEDY}")


def _segments(content: bytes) -> Iterator[_Segment]:
    found = _MARKER.search(content, len(_START))
    while found:
        start, marker = found.start(), found[0][1]
        if marker == _EOI:
            yield _Segment(marker, END, b"")
            return
        stop = start + 2 + max(int.from_bytes(content[start + 2 : start + 4], "big"), 2)
        found = _MARKER.search(content, stop)
        yield _Segment(marker, content[start:stop], content[stop : found.start() if found else None])


def _has(segments: list[_Segment], markers: Collection[int]) -> bool:
    return any(each.marker in markers for each in segments)


def _tidied(segments: list[_Segment]) -> bytes:
    """Tables and scans alone, with no end marker."""
    parts, sequential = [_START], _has(segments, _SEQUENTIAL)
    for marker, head, rest in segments:
        if marker == _SOS:  # a sequential scan has every coefficient, whatever it says
            parts += head[:-3] + b"\0\x3f\0" if sequential else head, rest
        elif marker != _EOI and marker not in _METADATA:
            parts.append(head)
    return b"".join(parts)


def _has_every_scan(segments: list[_Segment]) -> bool:
    """libjpeg does not miss the last scans of a file that has several."""
    frame = next((each.head for each in segments if each.marker in _SEQUENTIAL | _PROGRESSIVE), b"")
    scans = [each.head for each in segments if each.marker == _SOS and len(each.head) >= 10]
    if _has(segments, _PROGRESSIVE):
        finished = sum(scan[4] * (scan[-2] + 1 - scan[-3]) for scan in scans if not scan[-1] & 15)
    else:
        finished = sum(scan[4] * 64 for scan in scans)
    return len(frame) > 9 and finished == 64 * frame[9]


def _complaint(body: bytes, space: str) -> str | None:
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(body + END, space, strict=True)
    except ValueError as error:
        if _LOST_DATA.search(str(error)) or _STRAY_BYTES.search(str(error)):
            return str(error)
        # simplejpeg does not take every sampling, and Pillow passes on no complaint. But a scan that is
        # whole gives the same pixels whatever follows it.
        if _check_with_pillow(body + END) != _check_with_pillow(body + b"\x5a" * 256 + END):
            return "premature end of data segment"
    return None


def _check_with_pillow(content: bytes) -> bytes:
    from PIL.JpegImagePlugin import JpegImageFile

    return JpegImageFile(io.BytesIO(content)).tobytes()
