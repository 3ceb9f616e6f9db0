"""What the name of a folder or a file says: its split, and whether it holds images or their targets."""

import functools
import re
from typing import Literal, NamedTuple

from feedline.core import checks

SPLITS = "train", "val", "test"
SPLIT_WORDS = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "val"),
    **dict.fromkeys(("testing", "test"), "test"),
}
RARE_SPLIT_WORDS = {"dev": "val", "evaluation": "test", "eval": "test"}
TRAIN_AND_TEST = {"train": ("train",), "test": ("test",), "all": ("train", "test")}
"""What may be asked of a dataset that has only those two, and the splits that each means."""

_SPLIT = re.compile(
    rf"(?<![a-z])({'|'.join([*SPLIT_WORDS, *RARE_SPLIT_WORDS])})"
    r"(?=(?:set|data|annot|images?|imgs?|labels?|masks?)?(?![a-z]))"
)
_TRAIN_AND_VAL = re.compile(r"train(?:ing)?[-_ +&]*(?:and[-_ ]*)?val(?:id(?:ation)?)?")
_IMAGES = r"(?:jpe?g ?)?(?:image|img|photo|picture|frame|still|input|original)s?|rgb|left img8bit|leftimg8bit"
_MASKS = (
    r"(?<!un)(?:mask|label|annot(?:ation)?|segmentation|trimap|matte)s?|ground ?truths?|manual"
    r"|\b(?:gt ?fine|gt ?coarse|gts?|segs?|anns?|semantic|instances?)\b"
)
# These could as well be classes, so they count only where the files pair up.
_INPUTS = r"\b(?:lr|lq|low|noisy|blur(?:red|ry)?|hazy|rainy?|sources?|degraded)\b"
_TARGETS = r"\b(?:hr|hq|high|clean|clear|sharp|targets?|depths?|outputs?)\b"
PICTURE_FOLDERS = re.compile(r"(?i)assets?|fig(ure)?s?|docs?|media|plots?|examples?|samples?")
"""Where a repository keeps its illustrations."""
PARTS = re.compile(r"(?i)(jpeg)?images|imgs?|imagesets|annotations?|segmentations|labels|meta(data)?")
"""Folders that are parts of a dataset, and hardly classes."""
_GENERIC = re.compile(rf"(?:(?:{_IMAGES}|{_MASKS}|data|sets?|split|dir|jpe?g|png|v|\d+) ?)*+")


class Name(NamedTuple):
    """A name, less its split. For `Train_Images2` that is "images2", and the split is "train"."""

    split: str | None
    rest: str
    is_rare: bool = False
    """The split is spelled in a way that counts only where no usual one is there, as `dev` and `trainval` are."""

    @property
    def is_generic(self) -> bool:
        """Whether it says nothing of the subject, as `images`, `val_set` and `train2017` do not."""
        is_number = self.split is None and self.rest.replace(" ", "").isdecimal()
        return bool(self.split or self.rest) and not is_number and bool(_GENERIC.fullmatch(self.rest))

    @property
    def role(self) -> Literal["images", "masks", "targets"] | None:
        if re.search(_MASKS, self.rest):
            return "masks"
        if re.search(_TARGETS, self.rest):
            return "targets"
        return "images" if re.search(f"{_IMAGES}|{_INPUTS}", self.rest) else None

    @property
    def is_target(self) -> bool:
        return self.role in ("masks", "targets")


@functools.lru_cache(4096)
def parse_name(name: str) -> Name:
    """Case and separators do not matter. Of two words for splits the last counts, but `train_val` is for training."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text, is_joined = _TRAIN_AND_VAL.subn("train", text)
    split, is_rare = None, False
    for match in [*_SPLIT.finditer(text)][-1:]:
        split, is_rare = (SPLIT_WORDS | RARE_SPLIT_WORDS)[match[1]], match[1] in RARE_SPLIT_WORDS
        text = f"{text[: match.start()]} {text[match.end() :]}"
    return Name(split, " ".join(re.findall(r"[^\W_]+", text)), is_rare or bool(split and is_joined))


def check_split(split: str | None) -> str | None:
    """One of `SPLITS`, "all" or None, from any usual spelling."""
    if split is None:
        return None
    word = SPLIT_WORDS.get(split.lower(), split) if isinstance(split, str) else split
    return checks.one_of("split", word, (*SPLITS, "all"))
