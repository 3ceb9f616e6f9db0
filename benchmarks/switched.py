"""Scripts as torch's users write them. Each runs twice, with only the import of DataLoader changed."""

import functools
import importlib

from recipes import (
    DENSE_BATCH,
    PHOTO_BATCH,
    WORKERS,
    cifar_steps,
    detr_steps,
    normalising,
    photo_crop,
    read_cifar,
)


def cifar(root):
    """The files' checksums are not CIFAR-10's, so the arrays are put in place as torchvision lays them out."""
    from torchvision import datasets, transforms

    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)
    datasets.VisionDataset.__init__(dataset, root, transform=transforms.Compose(cifar_steps(transforms)))
    images, labels = read_cifar(root)
    dataset.data, dataset.targets = images.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1), labels.tolist()
    return dataset, {"batch_size": 128}


def folder(root):
    from torchvision import datasets, transforms

    steps = transforms.Compose([*photo_crop(transforms), *normalising(transforms)])
    return datasets.ImageFolder(root, steps), {"batch_size": PHOTO_BATCH}


def timm(root):
    from timm.data import create_transform
    from torchvision import datasets

    recipe = {
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "interpolation": "bicubic",
        "re_prob": 0.25,
        "re_mode": "pixel",
    }
    return datasets.ImageFolder(root, create_transform(224, True, **recipe)), {"batch_size": PHOTO_BATCH}


def _regrouped(rows):
    return tuple(zip(*rows, strict=True))


def coco(root):
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    steps = v2.Compose([v2.ToImage(), *detr_steps(v2), v2.ToDtype(torch.float32, scale=True)])
    dataset = datasets.CocoDetection(f"{root}/boxes/images", f"{root}/instances.json", transforms=steps)
    dataset.ids = [id_ for id_ in dataset.ids[::3] if dataset.coco.imgToAnns[id_]]
    return datasets.wrap_dataset_for_transforms_v2(dataset), {
        "batch_size": DENSE_BATCH,
        "collate_fn": _regrouped,
    }


def _epochs(module, script, root):
    dataset, options = script(root)
    kind = importlib.import_module(module).DataLoader
    loader = kind(dataset, shuffle=True, num_workers=WORKERS, persistent_workers=True, **options)
    return lambda: sum(len(labels) for _, labels in loader)


for _script in cifar, folder, timm, coco:
    for _suffix, _module in ("ours", "feedline.torch"), ("torch", "torch.utils.data"):
        globals()[f"{_script.__name__}_{_suffix}"] = functools.partial(_epochs, _module, _script)
