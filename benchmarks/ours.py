"""feedline's contenders. Each takes a folder, and returns a function that runs an epoch and counts its images."""

from recipes import (
    CIFAR_BATCH,
    DENSE_BATCH,
    PHOTO_BATCH,
    WORKERS,
    cifar_steps,
    detr_steps,
    evaluation_crop,
    large_scale_jitter,
    normalising,
    photo_crop,
    simclr_view,
)

import feedline as fl
from feedline import transforms as T


class _Epochs:
    def __init__(self, loader, counted):
        self.loader, self._counted = loader, counted

    def __call__(self):
        return sum(len(batch[self._counted]) for batch in self.loader)


def _epochs(dataset, batch_size, images="image", workers=WORKERS, **options):
    loader = fl.Loader(
        dataset, batch_size, shuffle=True, seed=0, workers=workers, as_tuple=(images, "label"), **options
    )
    return _Epochs(loader, 1)


def cifar(root, after_flip=(), last=(), **options):
    return _epochs(fl.cifar10(root).map(cifar_steps(T, after_flip, last)), CIFAR_BATCH, **options)


def cifar_one_worker(root):
    return cifar(root, workers=1)


def cifar_cutout(root):
    return cifar(root, last=[T.Cutout(8)])


def cifar_erasing(root):
    return cifar(root, last=[T.RandomErasing()])


def cifar_randaugment(root, **options):
    return cifar(root, [T.RandAugment()], [T.RandomErasing()], **options)


def cifar_pillow_steps(root):
    from torchvision import transforms

    steps = [T.ToPIL(), transforms.Compose(cifar_steps(transforms))]
    return _epochs(fl.cifar10(root).map(steps), CIFAR_BATCH, executor="processes")


def cifar_files(root, **options):
    return _epochs(fl.open(root).map(cifar_steps(T)), CIFAR_BATCH, **options)


def cifar_files_one_worker(root):
    return cifar_files(root, workers=1)


def cifar_parquet(root):
    return cifar_files(f"{root}.parquet")


def cifar_parquet_one_worker(root):
    return cifar_files(f"{root}.parquet", workers=1)


def photos(root, **options):
    return _epochs(fl.open(root).map([*photo_crop(T), *normalising(T)]), PHOTO_BATCH, **options)


def photos_one_worker(root):
    return photos(root, workers=1)


def photos_2000(root):
    """Few enough for any seek index. They come ten times an epoch, so that its end does not weigh more."""
    dataset = fl.open(root)
    few = dataset.select([*range(0, len(dataset), len(dataset) // 2000)] * 10)
    return _epochs(few.map([*photo_crop(T), *normalising(T)]), PHOTO_BATCH)


def photos_no_index(root):
    return photos(root, seek_index=False)


def photos_first_epoch(root):
    dataset = fl.open(root).map([*photo_crop(T), *normalising(T)])
    return lambda: _epochs(dataset, PHOTO_BATCH)()  # a new loader starts with an empty index


def photos_mindrecord(root):
    return photos(f"{root}.mindrecord")


def photos_tar(root):
    return photos(f"{root}.tar")


def photos_zip_stored(root):
    return photos(f"{root}-stored.zip")


def photos_zip_deflated(root):
    return photos(f"{root}-deflated.zip")


def photos_cached(root):
    return _epochs(fl.open(root).cache().map([*photo_crop(T), *normalising(T)]), PHOTO_BATCH)


def photos_pillow_steps(root):
    from torchvision import transforms

    steps = [T.ToPIL(), transforms.Compose([*photo_crop(transforms), *normalising(transforms)])]
    return _epochs(fl.open(root).map(steps), PHOTO_BATCH, executor="processes")


def evaluation(root):
    return _epochs(fl.open(root).map([*evaluation_crop(T), *normalising(T)]), PHOTO_BATCH)


def modern(root):
    steps = [*photo_crop(T), T.TrivialAugmentWide(), *normalising(T), T.RandomErasing()]
    return _epochs(fl.open(root).map(steps), PHOTO_BATCH, batch_ops=T.MixUp(0.2, 1000))


def deit(root):
    steps = [T.RandomResizedCrop(224, interpolation="bicubic"), T.RandomHorizontalFlip()]
    steps += [T.TimmRandAugment("rand-m9-mstd0.5-inc1", "bicubic"), *normalising(T)]
    mix = T.RandomChoice([T.MixUp(0.8, 1000), T.CutMix(1.0, 1000)])
    return _epochs(fl.open(root).map([*steps, T.RandomErasing(value="random")]), PHOTO_BATCH, batch_ops=mix)


def simclr(root):
    view, names = [*simclr_view(T), *normalising(T)], ["view1", "view2"]
    return _epochs(fl.open(root).map(T.Views([view, view]), output_columns=names), PHOTO_BATCH, names)


def _pair_epochs(dataset, target):
    loader = fl.Loader(
        dataset, DENSE_BATCH, shuffle=True, seed=0, workers=WORKERS, as_tuple=("image", target)
    )
    return _Epochs(loader, 0)


def semantic(root):
    steps = [T.RandomResize(260, 1040), T.RandomHorizontalFlip(), T.RandomCrop(480, pad_if_needed=True)]
    return _pair_epochs(
        fl.mask_folder(f"{root}/images", f"{root}/masks", fill=255).map(steps + normalising(T)), "mask"
    )


def pairs(root):
    steps = [T.RandomCrop(48), T.RandomHorizontalFlip(), T.RandomRotate90(), T.ToTensor()]
    return _pair_epochs(
        fl.image_pairs(f"{root}/small", f"{root}/large").map(steps).map(T.ToTensor(), "target"), "target"
    )


def _object_epochs(dataset, layout, workers=WORKERS):
    loader = fl.Loader(
        dataset, DENSE_BATCH, shuffle=True, seed=0, workers=workers, collate={"objects": layout}
    )
    return _Epochs(loader, "image")


def _yolo_steps(*on_masks):
    sanitize = T.SanitizeBoundingBoxes(min_size=2, min_visibility=0.1, max_aspect=100)
    last = [T.ConvertBoundingBoxFormat("cxcywh", normalize=True), T.PILToTensor()]
    return [T.Mosaic(640), sanitize, T.RandomHSV(), T.RandomHorizontalFlip(), *on_masks, *last]


def mosaic(root, **options):
    return _object_epochs(fl.yolo(f"{root}/boxes").map(_yolo_steps()), "flat", **options)


def mosaic_first_epoch(root):
    dataset = fl.yolo(f"{root}/boxes").map(_yolo_steps())
    return lambda: _object_epochs(dataset, "flat")()


def mosaic_cached(root, **options):
    return _object_epochs(fl.yolo(f"{root}/boxes").cache().map(_yolo_steps()), "flat", **options)


def mosaic_masks(root, **options):
    dataset = fl.yolo(f"{root}/polygons", masks=True).map(_yolo_steps(T.InstanceMap(4)))
    return _object_epochs(dataset, "flat", **options)


def _coco(root, masks):
    """The peer cannot take images that have no objects."""
    dataset = fl.coco(f"{root}/boxes/images", f"{root}/instances.json", masks=masks)
    return dataset.select([len(each["objects"]["boxes"]) > 0 for each in dataset.keep("objects")])


def detr(root, **options):
    return _object_epochs(_coco(root, masks=False).map([*detr_steps(T), T.ToTensor()]), "list", **options)


def lsj(root, **options):
    return _object_epochs(
        _coco(root, masks=True).map([*large_scale_jitter(T), T.ToTensor()]), "list", **options
    )
