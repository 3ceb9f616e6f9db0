"""What every contender agrees on."""

import glob

import numpy as np

WORKERS = 2
CIFAR_BATCH, PHOTO_BATCH, DENSE_BATCH = 512, 64, 16
MEAN, STD = np.float32([0.4914, 0.4822, 0.4465]), np.float32([0.2470, 0.2435, 0.2616])
TRAINING_FILES = "data_batch_*.bin"


def read_cifar(root, pattern=TRAINING_FILES):
    files = sorted(glob.glob(f"{root}/{pattern}"))
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), records[:, 0].astype(np.int64)


def jpegs(root):
    return sorted(glob.glob(f"{root}/*/*.jpg"))


def cifar_steps(T, after_flip=(), last=()):
    """`T` is feedline's transforms or torchvision's, which take the same arguments."""
    crop = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
    return [*crop, *after_flip, T.ToTensor(), T.Normalize(MEAN.tolist(), STD.tolist()), *last]


def photo_crop(T):
    return [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]


def evaluation_crop(T):
    return [T.Resize(256), T.CenterCrop(224)]


def simclr_view(T):
    jitter = T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8)
    return [*photo_crop(T), jitter, T.RandomGrayscale(0.2), T.RandomApply([T.GaussianBlur(23)], p=0.5)]


def normalising(T):
    return [T.ToTensor(), T.Normalize(MEAN.tolist(), STD.tolist())]


def detr_steps(T):
    """RT-DETR's, up to the conversion."""
    crop = [T.RandomZoomOut(), T.RandomApply([T.RandomIoUCrop()], 0.8), T.SanitizeBoundingBoxes()]
    resize = [T.RandomHorizontalFlip(), T.Resize((640, 640)), T.SanitizeBoundingBoxes()]
    return [T.RandomPhotometricDistort(), *crop, *resize, T.ConvertBoundingBoxFormat("CXCYWH")]


def large_scale_jitter(T):
    crop = [T.ScaleJitter((1024, 1024)), T.RandomCrop(1024, pad_if_needed=True)]
    return [*crop, T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes()]
