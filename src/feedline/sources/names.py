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
ILLUSTRATION_FOLDERS = re.compile(r"(?i)assets?|fig(ure)?s?|docs?|media|plots?|examples?|samples?")
"""The folders in which a repository keeps its illustrations."""
LAYOUT_FOLDERS = re.compile(
    r"(?i)(jpeg)?images|imgs?|imagesets|annotations?|segmentations|labels|meta(data)?"
)
"""The folders that are parts of a dataset's layout, and hardly ever classes."""

_RARE_SPLIT_WORDS = {"dev": "val", "evaluation": "test", "eval": "test"}
_SPLIT = re.compile(
    rf"(?<![a-z])({'|'.join([*SPLIT_WORDS, *_RARE_SPLIT_WORDS])})"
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
_GENERIC = re.compile(rf"(?:(?:{_IMAGES}|{_MASKS}|data|sets?|split|dir|jpe?g|png|v|\d+) ?)*+")


class ParsedName(NamedTuple):
    """A name taken apart. For `Train_Images2`, `split` is "train" and `rest` is "images2"."""

    split: str | None
    rest: str
    is_rare: bool = False
    """Whether the split has a spelling, such as `dev` or `trainval`, that counts only if no usual one is there."""

    @property
    def is_generic(self) -> bool:
        """Whether the name says nothing about the subject, like `images`, `val_set` and `train2017`."""
        is_number = self.split is None and self.rest.replace(" ", "").isdecimal()
        return bool(self.split or self.rest) and not is_number and bool(_GENERIC.fullmatch(self.rest))

    @property
    def role(self) -> Literal["images", "masks", "targets"] | None:
        """What a folder of this name seems to hold. "targets" are images such as `hr` or `depth`."""
        if re.search(_MASKS, self.rest):
            return "masks"
        if re.search(_TARGETS, self.rest):
            return "targets"
        return "images" if re.search(f"{_IMAGES}|{_INPUTS}", self.rest) else None

    @property
    def is_target(self) -> bool:
        return self.role in ("masks", "targets")


@functools.lru_cache(4096)
def parse_name(name: str) -> ParsedName:
    """Separate a name's split from the rest of it, ignoring case and separators.

    Of two words for splits the last counts, but `train_val` is a training split.
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text, is_joined = _TRAIN_AND_VAL.subn("train", text)
    split, is_rare = None, False
    if matches := list(_SPLIT.finditer(text)):
        last = matches[-1]
        split = (SPLIT_WORDS | _RARE_SPLIT_WORDS)[last[1]]
        is_rare = last[1] in _RARE_SPLIT_WORDS or bool(is_joined)
        text = f"{text[: last.start()]} {text[last.end() :]}"
    return ParsedName(split, " ".join(re.findall(r"[^\W_]+", text)), is_rare)


def check_split(split: str | None) -> str | None:
    """Turn any usual spelling of a `split` argument into one of `SPLITS`, "all" or None."""
    if split is None:
        return None
    word = SPLIT_WORDS.get(split.lower(), split) if isinstance(split, str) else split
    return checks.require_choice("split", word, (*SPLITS, "all"))
