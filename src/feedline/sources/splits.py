"""The splits of a dataset, and the words for them in the names of folders and files."""

import re
from collections import defaultdict

SPLITS = "train", "val", "test"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TRAIN_AND_TEST = {"train": ("train",), "test": ("test",), "all": ("train", "test")}
"""What may be asked of a dataset that has only those two, and the splits that each means."""

# A folder of images with one of these names could as well be a class.
_SHARD_WORDS = SPLIT_WORDS | {"dev": "val", "eval": "test", "evaluation": "test"}
_FOLDER = re.compile(rf"(.*[-_ ])?({'|'.join(SPLIT_WORDS)})([-_ ].*|set|\d+)?")


def split_folders(names: list[str]) -> dict[str, str]:
    """Which of these folders holds each split. One named `train` among others is a class, of vehicles."""
    alike: dict[tuple[str | None, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if match := _FOLDER.fullmatch(name.lower()):
            alike[match[1], match[3]].setdefault(SPLIT_WORDS[match[2]], name)
    found = max(alike.values(), key=len, default={})
    if len(found) < 2 and not (len(names) == 1 and names[0].lower() in SPLIT_WORDS):
        return {}
    return {split: found[split] for split in SPLITS if split in found}


def split_of_shard(name: str) -> str | None:
    """The last word that names one decides."""
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next((_SHARD_WORDS[word] for word in words if word in _SHARD_WORDS), None)
