"""Where a command's picture or report goes."""

from pathlib import Path


def checked_file(given: Path, suffixes: tuple[str, ...]) -> Path:
    """Called before the work, so that none is wasted. The suffix keeps a slip from replacing a dataset's file."""
    path = given.expanduser()
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name a file in it, such as {path / f'out{suffixes[0]}'}"
        )
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The name {str(path)!r} must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}. Make it first")
    return path
