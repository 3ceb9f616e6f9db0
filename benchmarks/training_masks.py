"""examples/segmentation.py through feedline and through torchvision: the mIoU of each of three seeds.

    python benchmarks/training_masks.py CamVid/train CamVid/trainannot --classes 11 --ignore 11

Each mask has its image's file name. A seed gives both the same first weights, and each its own augmentations.
"""

import statistics
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import io, tv_tensors
from torchvision.transforms import v2

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from segmentation import CROP, MEAN, SIDE, STD, Network, datasets, fit, loaders, mean_iou, parser_of


class Pairs(torch.utils.data.Dataset):
    def __init__(self, options, part, steps):
        names = [Path(path).name for path in part.keep("path").arrays()["path"]]
        self.images = [io.decode_image(Path(options.images, name), "RGB") for name in names]
        self.masks = [io.decode_image(Path(options.masks, name))[0] for name in names]
        to_float = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
        self.steps = v2.Compose([*steps, to_float, v2.Normalize(MEAN, STD)])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.steps(tv_tensors.Image(self.images[row]), tv_tensors.Mask(self.masks[row]))


def torchvision_loaders(options, seed):
    train, test = datasets(options.images, options.masks, options.ignore)  # only for the names in each part
    augment = [
        v2.RandomResize(2 * SIDE // 3, 3 * SIDE // 2),
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(CROP, pad_if_needed=True, fill={tv_tensors.Mask: options.ignore, "others": 0}),
    ]
    order = torch.Generator().manual_seed(seed)
    return (
        DataLoader(Pairs(options, train, augment), options.batch_size, shuffle=True, generator=order),
        DataLoader(Pairs(options, test, [v2.Resize(SIDE)])),
    )


def main():
    options = parser_of(__doc__).parse_args()
    for name, make in ("feedline", loaders), ("torchvision", torchvision_loaders):
        scores = []
        for seed in range(3):
            torch.manual_seed(seed)
            model, (train, test) = Network(options.classes), make(options, seed)
            fit(model, train, options.epochs, options.ignore)
            scores.append(mean_iou(model, test, options.classes, options.ignore))
        print(f"{name:14}mIoU {statistics.mean(scores):.1%} ({', '.join(f'{each:.1%}' for each in scores)})")


if __name__ == "__main__":
    main()
