"""What a command takes when it is not told: the training recipe."""

from feedline import transforms as T
from feedline.core.spec import ObjectsSpec
from feedline.dataset.dataset import Dataset
from feedline.dataset.left_behind import find_left_behind
from feedline.tools.stored_objects import objects_in

_LARGEST_THUMBNAIL = 96
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def has_thumbnails(dataset: Dataset) -> bool:
    """Whether all images are small and of one size, as in CIFAR and MNIST."""
    spec = dataset.columns.get("image")
    return spec is not None and all(side and side <= _LARGEST_THUMBNAIL for side in spec.shape)


def default_batch_size(dataset: Dataset) -> int:
    return 16 if objects_in(dataset) else 512 if has_thumbnails(dataset) else 64


def has_own_steps(dataset: Dataset) -> bool:
    """As one from JSON may have, which then needs no recipe."""
    return any(call.name == "map" for call in dataset._calls)


def with_default_recipe(dataset: Dataset) -> Dataset:
    """The usual steps, without any column of places that was not declared, and so could not follow them."""
    dataset = _with_recipe(dataset)
    stale = {
        name
        for _, left in find_left_behind(dataset._pipeline, dataset._tied, dataset.columns)
        for name in left
    }
    return dataset.keep([name for name in dataset.columns if name not in stale]) if stale else dataset


def _with_recipe(dataset: Dataset) -> Dataset:
    """CIFAR's recipe for thumbnails, ImageNet's for photos, and YOLO's for objects. Other data is left as it is."""
    spec = dataset.columns.get("image")
    if spec is None or spec.layout != "HWC":
        return dataset
    height, width, channels = spec.shape
    objects, flip = objects_in(dataset), [T.RandomHorizontalFlip()] * _can_be_mirrored(dataset)
    if objects and len(objects) == len(dataset._followers):  # other targets may be unable to follow a mosaic
        colour = [T.RandomHSV()] * (channels == 3 and spec.dtype == "uint8")
        return dataset.map([T.Mosaic(640), *colour, *flip, T.SanitizeBoundingBoxes(min_size=2), T.ToTensor()])
    crop = (
        # A mirror needs no fill, which a mask may lack.
        T.RandomCrop((height, width), padding=4, padding_mode="reflect" if dataset._followers else "constant")
        if height and width and has_thumbnails(dataset) and not objects
        else T.RandomResizedCrop(224)
    )
    mean, std = _IMAGENET if channels == 3 else ((0.5,), (0.25,))
    scaling = [T.ConvertImageDtype()] if spec.dtype.kind in "iu" and spec.dtype != "uint8" else []
    return dataset.map([crop, *flip, T.ToTensor(), *scaling, T.Normalize(mean, std)])


def _can_be_mirrored(dataset: Dataset) -> bool:
    """Not with keypoints whose pairs are unknown."""
    unpaired = (
        dataset.columns[name] for name, each in objects_in(dataset).items() if each.flip_pairs is None
    )
    return not any(isinstance(spec, ObjectsSpec) and "keypoints" in spec.fields for spec in unpaired)
