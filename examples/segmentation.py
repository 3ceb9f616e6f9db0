"""Train a small network to give each pixel a class, in PyTorch.

python examples/segmentation.py CamVid/train CamVid/trainannot --classes 11 --ignore 11
"""

import argparse

import torch
from torch import nn

import feedline as fl
from feedline import transforms as T

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE, CROP = 96, 80


def datasets(images, masks, ignore):
    """Only the image is named in these steps. The mask follows, and new area in it is `ignore`."""
    train, test = fl.mask_folder(images, masks, fill=ignore).split([0.75, 0.25], seed=0)
    convert = [T.ToTensor(), T.Normalize(MEAN, STD)]
    augment = [
        T.RandomResize(2 * SIDE // 3, 3 * SIDE // 2),
        T.RandomHorizontalFlip(),
        T.RandomCrop(CROP, pad_if_needed=True),
    ]
    return train.map(augment + convert), test.map([T.Resize(SIDE), *convert])


class Network(nn.Module):
    def __init__(self, classes, width=16):
        super().__init__()

        def block(inputs, outputs, **options):
            convolution = nn.Conv2d(inputs, outputs, 3, bias=False, **{"padding": 1} | options)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

        self.layers = nn.Sequential(
            block(3, width, stride=2),
            block(width, 2 * width, stride=2),
            block(2 * width, 2 * width, padding=2, dilation=2),
            block(2 * width, 2 * width, padding=4, dilation=4),
            nn.Conv2d(2 * width, classes, 1),
        )

    def forward(self, images):
        return nn.functional.interpolate(self.layers(images), images.shape[2:], mode="bilinear")


def fit(model, loader, epochs, ignore):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * len(loader))
    for _ in range(epochs):
        for images, masks in loader:
            loss = nn.functional.cross_entropy(model.train()(images), masks.long(), ignore_index=ignore)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def mean_iou(model, loader, classes, ignore):
    """Over the classes that the masks hold."""
    confusion = 0
    for images, masks in loader:
        pairs = (masks.long() * classes + model.eval()(images).argmax(1))[masks != ignore]
        confusion += pairs.bincount(minlength=classes**2).view(classes, classes)
    both, true, predicted = confusion.diag(), confusion.sum(1), confusion.sum(0)
    return float((both / (true + predicted - both))[true > 0].mean())


def parser_of(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", help="a folder of images")
    parser.add_argument("masks", help="a folder with a mask for each")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--ignore", type=int, default=255, help="the value of pixels that have no class")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    return parser


def loaders(options, seed, device=None):
    train, test = datasets(options.images, options.masks, options.ignore)
    delivery = {"output": "torch", "device": device, "as_tuple": ("image", "mask")}
    return fl.Loader(train, options.batch_size, shuffle=True, seed=seed, **delivery), fl.Loader(
        test, 1, **delivery
    )


def main():
    options, device = parser_of(__doc__).parse_args(), "cuda" if torch.cuda.is_available() else None
    train, test = loaders(options, 0, device)
    print(train.explain())
    torch.manual_seed(0)
    model = Network(options.classes).to(device)
    fit(model, train, options.epochs, options.ignore)
    print(f"mIoU {mean_iou(model, test, options.classes, options.ignore):.1%}")


if __name__ == "__main__":
    main()
