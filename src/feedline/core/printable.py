"""Names that came from a disk, made safe to show."""

import re

# Controls, line breaks, marks that reorder text, and the surrogates of a name that is not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with whatever a terminal or a page would obey written as an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
