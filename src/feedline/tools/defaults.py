"""What a command takes when it is not told: the training recipe."""

from feedline import transforms as T
from feedline.dataset.dataset import Dataset

_LARGEST_THUMBNAIL = 96
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def has_thumbnails(dataset: Dataset) -> bool:
    """Whether all images are small and of one size, as in CIFAR and MNIST."""
    spec = dataset.columns.get("image")
    return spec is not None and all(side and side <= _LARGEST_THUMBNAIL for side in spec.shape)


def has_own_steps(dataset: Dataset) -> bool:
    """As one from JSON may have, which then needs no recipe."""
    return any(call.name == "map" for call in dataset._calls)


def with_default_recipe(dataset: Dataset) -> Dataset:
    """CIFAR's recipe for thumbnails, and ImageNet's for photos. Other data is left as it is."""
    spec = dataset.columns.get("image")
    if spec is None or spec.layout != "HWC":
        return dataset
    height, width, channels = spec.shape
    crop = (
        # A mirror needs no fill, which a mask may lack.
        T.RandomCrop((height, width), padding=4, padding_mode="reflect" if dataset._followers else "constant")
        if height and width and has_thumbnails(dataset)
        else T.RandomResizedCrop(224)
    )
    mean, std = _IMAGENET if channels == 3 else ((0.5,), (0.25,))
    return dataset.map([crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(mean, std)])
