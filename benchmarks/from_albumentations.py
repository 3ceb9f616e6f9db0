"""Albumentations' pipelines and steps, as they are and translated, in CPU time.

    python benchmarks/from_albumentations.py DATA [NAME ...] [--rounds N] [--cache FOLDER]

DATA is as for run.py, and a NAME is a pipeline, "steps" or a step. Both sides make whole batches of tensors.
Albumentations runs in this process with OpenCV's decoder and one thread, so it pays nothing for workers.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "FEEDLINE_BACKGROUND_COMPILE": "0"}

import albumentations as A
import cv2
import inputs
import numpy as np
import torch
from recipes import jpegs

import feedline as fl

BATCH = 16
warnings.simplefilter("ignore")


def unet(root):
    steps = A.Compose([
        A.PadIfNeeded(384, 384),
        A.RandomCrop(384, 384),
        A.HorizontalFlip(),
        A.VerticalFlip(),
        A.ShiftScaleRotate(border_mode=cv2.BORDER_REFLECT_101),
        A.OneOf([A.ElasticTransform(alpha=120, sigma=6), A.GridDistortion()]),
        A.CLAHE(),
        A.RandomBrightnessContrast(),
        A.GaussNoise(),
        A.CoarseDropout(),
        A.Normalize(),
        A.ToTensorV2(),
    ])  # fmt: skip
    paths = sorted(root.glob("images/*"))

    def read(row):
        mask = cv2.imread(f"{root}/masks/{paths[row].stem}.png", cv2.IMREAD_GRAYSCALE)
        return steps(image=decode(paths[row]), mask=mask)

    return fl.mask_folder(root / "images", root / "masks").map(steps), read


def classification(root):
    steps = A.Compose([
        A.RandomResizedCrop((384, 384)),
        A.Transpose(),
        A.HorizontalFlip(),
        A.VerticalFlip(),
        A.ShiftScaleRotate(),
        A.HueSaturationValue(),
        A.RandomBrightnessContrast(),
        A.Normalize(),
        A.CoarseDropout(),
        A.ToTensorV2(),
    ])  # fmt: skip
    paths = jpegs(root)
    return fl.image_folder(root).map(steps), lambda row: steps(image=decode(paths[row])) | {"label": row}


def detection(root):
    from pycocotools.coco import COCO

    steps = A.Compose(
        [
            A.RandomSizedBBoxSafeCrop(512, 512, erosion_rate=0.2),
            A.HorizontalFlip(),
            A.Affine(scale=(0.8, 1.2), rotate=(-10, 10)),
            A.OneOf([A.HueSaturationValue(), A.RandomBrightnessContrast()], p=0.9),
            A.OneOf([A.MotionBlur(), A.GaussianBlur()], p=0.2),
            A.ToGray(p=0.01),
            A.Normalize(),
            A.ToTensorV2(),
        ],
        A.BboxParams("coco", ["labels"], min_area=16, min_visibility=0.2, clip=True),
    )
    with contextlib.redirect_stdout(None):
        coco = COCO(root / "instances.json")

    def read(row):
        objects, image = coco.imgToAnns[row], decode(root / "boxes/images" / coco.imgs[row]["file_name"])
        boxes = np.array([each["bbox"] for each in objects], np.float32).reshape(-1, 4)
        return steps(image=image, bboxes=boxes, labels=[each["category_id"] for each in objects])

    return fl.coco(root / "boxes/images", root / "instances.json").map(steps), read


PIPELINES = {unet: "semantic", classification: "photos", detection: "detection"}
STEPS = [
    *(A.HorizontalFlip(), A.VerticalFlip(), A.Transpose(), A.RandomRotate90(), A.D4()),
    *(A.Resize(320, 320), A.Resize(320, 320, cv2.INTER_AREA), A.Resize(320, 320, cv2.INTER_CUBIC)),
    *(
        A.LongestMaxSize(640),
        A.PadIfNeeded(640, 640),
        A.RandomCrop(384, 384),
        A.RandomResizedCrop((384, 384)),
    ),
    *(A.ShiftScaleRotate(), A.Rotate(border_mode=cv2.BORDER_REFLECT_101), A.Perspective()),
    *(A.ElasticTransform(), A.GridDistortion(), A.OpticalDistortion()),
    *(A.RandomBrightnessContrast(), A.RandomGamma(), A.HueSaturationValue(), A.RGBShift(), A.ColorJitter()),
    *(A.CLAHE(), A.ToGray(), A.Blur(), A.GaussianBlur(), A.MotionBlur(), A.MedianBlur(), A.Sharpen()),
    *(A.GaussNoise(), A.ImageCompression(), A.CoarseDropout(), A.Normalize()),
]


def decode(path):
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)


def time_peer(read, count):
    """Stack what can be stacked, as torch's default collate function does."""
    start, order = time.process_time(), np.random.permutation(count).tolist()
    for first in range(0, count, BATCH):
        samples = [read(row) for row in order[first : first + BATCH]]
        for name in samples[0].keys() & {"image", "mask"}:
            values = [sample[name] for sample in samples]
            (torch.stack if torch.is_tensor(values[0]) else np.stack)(values)
    return (time.process_time() - start) / count


def time_loader(loader, count):
    start = time.process_time()
    for _ in loader:
        pass
    return (time.process_time() - start) / count


def compare(dataset, read, rounds, **options):
    """Return each side's milliseconds for an image, and the median, least and greatest of the rounds' ratios."""
    loader, count = fl.Loader(dataset, BATCH, shuffle=True, seed=0, **options), len(dataset)
    times = [(time_peer(read, count), time_loader(loader, count)) for _ in range(rounds + 1)][1:]
    theirs, ours = (1000 * statistics.median(side) for side in zip(*times, strict=True))
    ratios = [first / second for first, second in times]
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{theirs:6.2f} ms {ours:6.2f} ms {statistics.median(ratios):6.2f} {spread:16}"


def compare_steps(data, names, rounds):
    photos = np.stack([cv2.resize(decode(path), (512, 512)) for path in jpegs(data / "photos")[:64]])
    for step in (step for step in STEPS if {"steps", type(step).__name__} & names):
        step.p, line = 1.0, f"{type(step).__name__ + ' ' + str(getattr(step, 'interpolation', '')):28}"
        for images in photos, photos.astype(np.float32) / 255:
            dataset = fl.from_arrays({"image": images}).map(step)
            line += compare(
                dataset, lambda row, step=step, images=images: step(image=images[row]), rounds, workers=0
            )
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="where to keep the inputs that are made")
    arguments = parser.parse_args()
    names = set(arguments.names or ["steps", *(pipeline.__name__ for pipeline in PIPELINES)])
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    print("Albumentations, feedline and the ratio. Steps have these for uint8, and then for float32.")
    with tempfile.TemporaryDirectory() as scratch:
        for pipeline in (pipeline for pipeline in PIPELINES if pipeline.__name__ in names):
            root = inputs.made(PIPELINES[pipeline], arguments.data, arguments.cache or Path(scratch))
            for label, options in ("", {}), (", no seek index", {"seek_index": False}):
                figures = compare(*pipeline(root), arguments.rounds, **options)
                print(f"{pipeline.__name__ + label:32}{figures}", flush=True)
    compare_steps(arguments.data, names, arguments.rounds)


if __name__ == "__main__":
    main()
