"""Draws gallery.md and its pictures: `python docs/gallery.py [FOLDER]`."""

import sys
import tempfile
from pathlib import Path

from detection_picture import write_coco
from PIL import Image

import feedline as fl
from feedline import transforms as T
from feedline.tools.preview import draw_preview

# Arguments are strong enough to show at this size. Images are 240 x 320.
SECTIONS = {
    "Crops and borders": [
        T.CenterCrop(160), T.Crop(160, 10, 10), T.Pad(30), T.PadTo(400, align="center"), T.RandomBoxSafeCrop(),
        T.RandomCrop(160), T.RandomForegroundCrop(160), T.RandomIoUCrop(), T.RandomZoomOut(prob=1),
        T.FiveCrop(120), T.TenCrop(120),
    ],
    "Resizing": [
        T.Letterbox(240), T.LongestMaxSize(160), T.RandomResize(60, 200), T.RandomResizedCrop(224),
        T.RandomScale((0.3, 1.0)), T.RandomShortestSize([60, 120, 180]), T.RandomSizedCrop(224, (100, 240)),
        T.Resize((120, 240)), T.ResizeAndCrop(200), T.ScaleJitter((200, 200), (0.3, 1.0)), T.SmallestMaxSize(120),
    ],
    "Flips and turns": [
        T.RandomHorizontalFlip(1), T.RandomRotate90(), T.RandomTranspose(1), T.RandomVerticalFlip(1),
    ],
    "Warps": [
        T.Affine(scale=(0.7, 1.2), rotate=20), T.ElasticDistortion(400, 12), T.ElasticTransform(150),
        T.GridDistortion(limit=0.5), T.OpticalDistortion(0.6), T.Perspective((0.1, 0.2)),
        T.RandomAffine(20, (0.1, 0.1), (0.7, 1.2), 10), T.RandomPerspective(prob=1), T.RandomRotation(45),
    ],
    "Colour": [
        T.BrightnessContrast(0.4, 0.4), T.CLAHE((4, 8)), T.ColorJitter(0.5, 0.5, 0.5, 0.2), T.Gamma((0.4, 2.0)),
        T.Grayscale(3), T.HueSaturationValue(0.2, 0.3, 0.2), T.RandomAutocontrast(1), T.RandomChannelPermutation(),
        T.RandomEqualize(1), T.RandomGrayscale(1), T.RandomHSV(), T.RandomInvert(1), T.RandomPhotometricDistort(),
        T.RandomPosterize(2, 1), T.RandomSolarize(128, 1), T.RGBShift(0.2, 0.2, 0.2),
    ],
    "Blur, noise and erasing": [
        T.BoxBlur((5, 15)), T.CoarseDropout((3, 6)), T.Cutout(80), T.GaussianBlur(21, (2, 6)), T.GaussianNoise(),
        T.JPEG((2, 15)), T.MedianBlur(9), T.MotionBlur((11, 25)), T.RandomAdjustSharpness(8, 1), T.RandomErasing(1),
        T.Sharpen((0.5, 1.0)),
    ],
    "Policies": [T.AugMix(6), T.AutoAugment(), T.RandAugment(), T.TimmRandAugment(), T.TrivialAugmentWide()],
    "Several images in one": [T.Blend(), T.CopyPaste(1), T.Mosaic(320)],
}  # fmt: skip

INTRODUCTION = """# Gallery

Each line is an original, and what a transform makes of it in the first epochs. Boxes and masks are drawn where a
step moves them. [The reference](reference/transforms.md) has the arguments.
"""


def choose_dataset(landscapes, step, section):
    """Return the landscapes with the targets that suit a step."""
    if section in ("Colour", "Blur, noise and erasing") or isinstance(
        step, T.AugMix | T.FiveCrop | T.TenCrop
    ):
        return landscapes.keep("image")
    if isinstance(step, T.RandomForegroundCrop):
        masks = [sample["objects"]["masks"].max(axis=0) for sample in landscapes]
        scenes = fl.from_arrays({"image": landscapes.keep("image").arrays()["image"], "mask": masks})
        return scenes.with_targets(mask=fl.targets.Mask())
    return landscapes


def main(folder):
    (folder / "gallery").mkdir(exist_ok=True)
    lines = [INTRODUCTION]
    with tempfile.TemporaryDirectory() as scratch:
        write_coco(Path(scratch), count=4, reduce=2)
        landscapes = fl.coco(f"{scratch}/images", f"{scratch}/instances.json", masks=True)
        for section, steps in SECTIONS.items():
            lines.append(f"## {section}\n")
            for step in steps:
                name = type(step).__name__
                crops = [f"crop {number}" for number in range({"FiveCrop": 5, "TenCrop": 10}.get(name, 0))]
                dataset = choose_dataset(landscapes, step, section).map(step, output_columns=crops or None)
                picture, _ = draw_preview(dataset, repr(step), samples=1, epochs=3)
                picture.thumbnail((760, 760), Image.Resampling.LANCZOS)
                picture.save(folder / f"gallery/{name}.webp", quality=70)
                lines.append(f"### {name}\n\n![{name}](gallery/{name}.webp)\n")
    (folder / "gallery.md").write_text("\n".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
