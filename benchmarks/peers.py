"""Other loaders, each set up as its own users would for speed.

Each function takes a folder, and returns a function that runs an epoch and counts its images.
"""

import glob
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from recipes import (
    CIFAR_BATCH,
    DENSE_BATCH,
    MEAN,
    PHOTO_BATCH,
    STD,
    TRAINING_FILES,
    WORKERS,
    cifar_steps,
    detr_steps,
    evaluation_crop,
    jpegs,
    large_scale_jitter,
    normalising,
    photo_crop,
    read_cifar,
    simclr_view,
)


def _data_loader(data, batch_size, **options):
    from torch.utils.data import DataLoader

    loader = DataLoader(data, batch_size, True, num_workers=WORKERS, persistent_workers=True, **options)
    return lambda: sum(len(labels) for _, labels in loader)


class PillowCifar:
    """What torchvision's CIFAR10 does for each sample."""

    def __init__(self, root, transform, files=TRAINING_FILES):
        from PIL.Image import fromarray

        self.images, self.labels = read_cifar(root, files)
        self.transform, self.to_pillow = transform, fromarray

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.transform(self.to_pillow(self.images[row])), self.labels[row]


def cifar_torchvision(root):
    from torchvision import transforms as T

    return _data_loader(PillowCifar(root, T.Compose(cifar_steps(T))), CIFAR_BATCH)


def cifar_randaugment_torchvision(root):
    from torchvision import transforms as T

    steps = cifar_steps(T, [T.RandAugment()], [T.RandomErasing()])
    return _data_loader(PillowCifar(root, T.Compose(steps)), CIFAR_BATCH)


def cifar_mlx(root):
    import mlx.data as dx

    rows = [{"image": image, "label": label} for image, label in zip(*read_cifar(root), strict=True)]
    buffer = dx.buffer_from_vector(rows)
    scale, shift = (np.tile(each, (32, 32, 1)) for each in (1 / (STD * 255), MEAN / STD))

    def epoch():
        stream = buffer.shuffle().to_stream().image_random_h_flip("image", 0.5)
        stream = stream.pad("image", 0, 4, 4, 0).pad("image", 1, 4, 4, 0).image_random_crop("image", 32, 32)
        stream = stream.batch(CIFAR_BATCH).key_transform("image", lambda images: images * scale - shift)
        return sum(len(batch["image"]) for batch in stream.prefetch(4, WORKERS))

    return epoch


def _dali(graph, batch_size, rows):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=batch_size, num_threads=WORKERS, device_id=None)
    def build():
        mirror = fn.random.coin_flip()
        return fn.crop_mirror_normalize(graph(fn), mirror=mirror, mean=list(MEAN * 255), std=list(STD * 255))

    pipeline = build()

    def epoch(batches=rows // batch_size):
        return sum(len(pipeline.run()[0]) for _ in range(batches))

    # It fills its queue between turns. Those batches are taken before the clock starts.
    epoch.drain = lambda: epoch(pipeline.prefetch_queue_depth)
    return epoch


def cifar_dali(root):
    from nvidia.dali import types

    images, _ = read_cifar(root)

    def batches():
        order = np.random.permutation(len(images))
        for start in range(0, len(images) - CIFAR_BATCH + 1, CIFAR_BATCH):
            yield images[order[start : start + CIFAR_BATCH]]

    def graph(fn):
        batch = fn.external_source(batches, cycle="quiet", layout="HWC")
        start = fn.cast(fn.random.uniform(values=list(range(-4, 5)), shape=[2]), dtype=types.INT32)
        return fn.slice(batch, start=start, shape=[32, 32], axes=[0, 1], out_of_bounds_policy="pad")

    return _dali(graph, CIFAR_BATCH, len(images))


def cifar_limit(root):
    """No loader, but a bound on one: threads that only gather the bytes and widen them to float32."""
    images, _ = read_cifar(root)
    pool = ThreadPoolExecutor(WORKERS)
    outputs = [np.zeros((CIFAR_BATCH, 32, 32, 3), np.float32) for _ in range(6)]

    def widen(job):
        number, rows = job
        np.copyto(outputs[number % len(outputs)][: len(rows)], images.take(rows, 0, mode="clip"))
        return len(rows)

    count = -(-len(images) // CIFAR_BATCH)
    return lambda: sum(pool.map(widen, enumerate(np.array_split(np.random.permutation(len(images)), count))))


def _pillow_folder(root, transform, **options):
    from torchvision.datasets import ImageFolder

    return _data_loader(ImageFolder(root, transform), PHOTO_BATCH, **options)


def tensor_images(root, transform):
    """torchvision's advice for speed: decode straight to uint8 tensors, and use the v2 transforms."""
    from torchvision import datasets, io

    return datasets.ImageFolder(root, transform, loader=lambda path: io.decode_image(path, "RGB"))


def _tensor_folder(root, transform, **options):
    return _data_loader(tensor_images(root, transform), PHOTO_BATCH, **options)


def v2_steps(steps, last=()):
    import torch
    from torchvision.transforms import v2

    normalise = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN.tolist(), STD.tolist())]
    return v2.Compose([*steps, *normalise, *last])


def _cifar_v2(make):
    """On eight batches, to keep its turns short. Fewer rows can only help it."""
    from torch.utils.data import Subset
    from torchvision.transforms import v2

    data = make(v2_steps(cifar_steps(v2)[:2]))
    return _data_loader(Subset(data, range(8 * CIFAR_BATCH)), CIFAR_BATCH)


def cifar_files_v2(root):
    return _cifar_v2(partial(tensor_images, root))


class HuggingFaceCifar:
    """Rows are fetched a batch at a time, and decoded straight to tensors."""

    def __init__(self, path, transform):
        import datasets

        datasets.disable_progress_bars()
        self.rows = datasets.Dataset.from_parquet(path, cache_dir=f"{path}.cache")
        self.rows, self.transform = self.rows.cast_column("img", datasets.Image(decode=False)), transform

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, rows):
        import torch
        from torchvision import io

        batch = self.rows[rows]
        files = (torch.frombuffer(each["bytes"], dtype=torch.uint8) for each in batch["img"])
        return [
            *zip(
                (self.transform(io.decode_image(each, "RGB")) for each in files), batch["label"], strict=True
            )
        ]


def cifar_parquet_v2(root):
    return _cifar_v2(partial(HuggingFaceCifar, f"{root}.parquet"))


def photos_torchvision(root):
    from torchvision import transforms as T

    return _pillow_folder(root, T.Compose([*photo_crop(T), *normalising(T)]))


def photos_v2(root):
    from torchvision.transforms import v2

    return _tensor_folder(root, v2_steps(photo_crop(v2)))


def evaluation_v2(root):
    from torchvision.transforms import v2

    return _tensor_folder(root, v2_steps(evaluation_crop(v2)))


def photos_dali(root):
    def graph(fn):
        files, _ = fn.readers.file(file_root=root, random_shuffle=True)
        return fn.resize(fn.decoders.image_random_crop(files, device="cpu"), size=[224, 224])

    return _dali(graph, PHOTO_BATCH, len(jpegs(root)))


def photos_tfdata(root):
    """As in TensorFlow's own recipe for ImageNet, only the crop is decoded, and it is resized without antialiasing."""
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2", CUDA_VISIBLE_DEVICES="")
    import tensorflow as tf

    # Of the image's shape, since broadcasting three channels is slow.
    levels = np.float32([MEAN, STD]) * 255
    shift, scale = (tf.constant(np.tile(values, (224, 224, 1))) for values in (levels[0], 1 / levels[1]))
    shapes = {"area_range": (0.08, 1), "aspect_ratio_range": (3 / 4, 4 / 3), "max_attempts": 10}

    def load(path):
        content = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(content),
            tf.zeros((1, 0, 4)),
            min_object_covered=0,
            use_image_if_no_bounding_boxes=True,
            **shapes,
        )
        window = tf.image.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), channels=3)
        return (tf.image.random_flip_left_right(tf.image.resize(window, (224, 224))) - shift) * scale

    paths = tf.data.Dataset.from_tensor_slices(files := jpegs(root)).shuffle(len(files))
    batches = paths.map(load, WORKERS).batch(PHOTO_BATCH).prefetch(2)
    return lambda: sum(map(len, batches))


def _mixing():
    from torch.utils.data import default_collate
    from torchvision.transforms import v2

    mix = v2.MixUp(alpha=0.2, num_classes=1000)
    return lambda samples: mix(*default_collate(samples))


def modern_torchvision(root):
    from torchvision import transforms as T

    steps = [*photo_crop(T), T.TrivialAugmentWide(), *normalising(T), T.RandomErasing()]
    return _pillow_folder(root, T.Compose(steps), collate_fn=_mixing())


def modern_v2(root):
    from torchvision.transforms import v2

    steps = v2_steps([*photo_crop(v2), v2.TrivialAugmentWide()], [v2.RandomErasing()])
    return _tensor_folder(root, steps, collate_fn=_mixing())


def simclr_torchvision(root):
    from torchvision import transforms as T

    view = T.Compose([*simclr_view(T), *normalising(T)])
    return _pillow_folder(root, lambda image: (view(image), view(image)))


def simclr_v2(root):
    from torchvision.transforms import v2

    view = v2_steps(simclr_view(v2))
    return _tensor_folder(root, lambda image: (view(image), view(image)))


def simclr_albumentations(root):
    """Its resize is not antialiased, so it does less work than the others."""
    import albumentations as A
    import cv2
    from torchvision.datasets import ImageFolder

    cv2.setNumThreads(0)
    view = A.Compose(
        [
            A.RandomResizedCrop((224, 224)),
            A.HorizontalFlip(),
            A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur(blur_limit=(23, 23), sigma_limit=(0.1, 2.0), p=0.5),
            A.Normalize(MEAN.tolist(), STD.tolist()),
            A.ToTensorV2(),
        ]
    )
    data = ImageFolder(
        root,
        lambda image: (view(image=image)["image"], view(image=image)["image"]),
        loader=lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB),
    )
    return _data_loader(data, PHOTO_BATCH)


class _Pairs:
    def __init__(self, root, folders, read):
        self.sides, self.read = [sorted(glob.glob(f"{root}/{folder}/*")) for folder in folders], read

    def __len__(self):
        return len(self.sides[0])

    def __getitem__(self, row):
        return self.read(*(side[row] for side in self.sides))


def semantic_v2(root):
    import torch
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    steps = v2.Compose([
        v2.RandomResize(260, 1040),
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
        v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        v2.Normalize(MEAN.tolist(), STD.tolist()),
    ])  # fmt: skip

    def read(image, mask):
        return steps(tv_tensors.Image(io.decode_image(image, "RGB")), tv_tensors.Mask(io.decode_image(mask)))

    return _data_loader(_Pairs(root, ["images", "masks"], read), DENSE_BATCH)


def semantic_albumentations(root):
    """It does not antialias."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = A.Compose([
        A.SmallestMaxSize(list(range(260, 1040))),
        A.RandomCrop(480, 480, pad_if_needed=True, fill_mask=255),
        A.HorizontalFlip(),
        A.Normalize(MEAN.tolist(), STD.tolist()),
        A.ToTensorV2(),
    ])  # fmt: skip

    def read(image, mask):
        made = steps(
            image=cv2.imread(image, cv2.IMREAD_COLOR_RGB), mask=cv2.imread(mask, cv2.IMREAD_GRAYSCALE)
        )
        return made["image"], made["mask"]

    return _data_loader(_Pairs(root, ["images", "masks"], read), DENSE_BATCH)


def pairs_opencv(root):
    """Pixels become floats only after the crop."""
    import cv2

    cv2.setNumThreads(0)

    def read(*paths):
        small, large = (cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths)
        top, left = (random.randrange(side - 47) for side in small.shape[:2])
        turns, step = random.randrange(4), random.choice([1, -1])
        crops = (
            small[top : top + 48, left : left + 48],
            large[4 * top : 4 * top + 192, 4 * left : 4 * left + 192],
        )
        return [
            np.divide(np.rot90(crop[:, ::step], turns).transpose(2, 0, 1), np.float32(255), order="C")
            for crop in crops
        ]

    return _data_loader(_Pairs(root, ["small", "large"], read), DENSE_BATCH)


def mosaic_ultralytics(root, task="detect", cache=False):
    """Its defaults. Without the cache, partners come from the images that a worker decoded last."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    from torch.utils.data import DataLoader
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    sys.modules["albumentations"] = None  # where that is installed, it adds steps of its own
    folder = f"{root}/{'boxes' if task == 'detect' else 'polygons'}/images"
    classes = {"names": dict(enumerate(map(str, range(80)))), "nc": 80, "channels": 3}
    data = build_yolo_dataset(get_cfg(overrides={"task": task, "cache": cache}), folder, DENSE_BATCH, classes)
    loader = DataLoader(
        data, DENSE_BATCH, True, num_workers=WORKERS, persistent_workers=True, collate_fn=data.collate_fn
    )
    return lambda: sum(len(batch["img"]) for batch in loader)


def mosaic_ultralytics_ram(root):
    return mosaic_ultralytics(root, cache="ram")


def mosaic_masks_ultralytics(root):
    return mosaic_ultralytics(root, task="segment")


def _coco_v2(root, recipe, keys):
    import torch
    from torchvision import datasets, io, tv_tensors
    from torchvision.transforms import v2

    class Coco(datasets.CocoDetection):
        def _load_image(self, id_):
            return tv_tensors.Image(io.decode_image(f"{self.root}/{self.coco.imgs[id_]['file_name']}", "RGB"))

    def collated(rows):
        return torch.stack([image for image, _ in rows]), [objects for _, objects in rows]

    steps = v2.Compose([*recipe(v2), v2.ToDtype(torch.float32, scale=True)])
    coco = Coco(f"{root}/boxes/images", f"{root}/instances.json", transforms=steps)
    coco.ids = [id_ for id_ in coco.ids if coco.coco.imgToAnns[id_]]
    return _data_loader(datasets.wrap_dataset_for_transforms_v2(coco, keys), DENSE_BATCH, collate_fn=collated)


def detr_v2(root):
    return _coco_v2(root, detr_steps, ("boxes", "labels"))


def lsj_v2(root):
    return _coco_v2(root, large_scale_jitter, ("boxes", "labels", "masks"))
