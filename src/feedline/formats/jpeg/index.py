"""Where the entry points of JPEG files are kept."""

import os


class SeekIndex:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = folder

    def describe(self) -> str:
        return "no seek index"
