"""What a command takes when it is not told: the split, and the training recipe."""

from feedline import transforms as T
from feedline.dataset.dataset import Dataset
from feedline.sources import open as opening
from feedline.sources.paths import PathLike

WHOLE = "all"
"""What a report calls the rows of data that is not split."""


def one_split(path: PathLike, split: str | None) -> tuple[str, Dataset]:
    """By default the training split, or the first that there is."""
    split = split or next(iter(opening.survey(path).splits), None)
    return split or WHOLE, opening.open(path, split)


def by_name(splits: tuple[str, ...]) -> dict[str, str | None]:
    """For each split of a `Survey`, its name in a report and what `open` takes for it."""
    return {split: split for split in splits} or {WHOLE: None}


_LARGEST_THUMBNAIL = 96
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def has_thumbnails(dataset: Dataset) -> bool:
    """Whether all images are small and of one size, as in CIFAR and MNIST."""
    spec = dataset.columns.get("image")
    return spec is not None and all(side and side <= _LARGEST_THUMBNAIL for side in spec.shape)


def with_default_recipe(dataset: Dataset) -> Dataset:
    """CIFAR's recipe for thumbnails, and ImageNet's for photos. Other data is left as it is."""
    spec = dataset.columns.get("image")
    if spec is None or spec.layout != "HWC":
        return dataset
    height, width, channels = spec.shape
    crop = (
        T.RandomCrop((height, width), padding=4)
        if height and width and has_thumbnails(dataset)
        else T.RandomResizedCrop(224)
    )
    mean, std = _IMAGENET if channels == 3 else ((0.5,), (0.25,))
    return dataset.map([crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(mean, std)])
