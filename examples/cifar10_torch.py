"""Train a small network on CIFAR-10 in PyTorch.

python examples/cifar10_torch.py data --download
python examples/cifar10_torch.py data --device cuda --resident
"""

import argparse

import torch
from torch import nn

import feedline as fl
from feedline import transforms as T

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def datasets(path, download=False):
    convert = [T.ToTensor(), T.Normalize(MEAN, STD)]
    augment = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
    train, test = (fl.cifar10(path, split, download=download) for split in ("train", "test"))
    return train.map(augment + convert), test.map(convert)


def network(width=32):
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())

    blocks = block(3, width), block(width, 2 * width), block(2 * width, 4 * width)
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4 * width * 4 * 4, 10))


def train_step(model, optimizer, images, labels):
    loss = nn.functional.cross_entropy(model.train()(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def count_correct(model, loader):
    return sum((model.eval()(images).argmax(1) == labels).sum() for images, labels in loader)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that holds CIFAR-10, or is to")
    parser.add_argument("--download", action="store_true")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else None)
    parser.add_argument("--resident", action="store_true", help="keep the images on the device")
    options = parser.parse_args()

    train, test = datasets(options.data, options.download)
    delivery = {
        "output": "torch",
        "device": options.device,
        "resident": options.resident,
        "channels_last": True,
        "as_tuple": ("image", "label"),
    }
    train_loader = fl.Loader(train, options.batch_size, shuffle=True, seed=0, last="drop", **delivery)
    test_loader = fl.Loader(test, 500, **delivery)
    print(train_loader.explain())

    torch.manual_seed(0)
    model = network().to(options.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, options.epochs * len(train_loader))
    for epoch in range(options.epochs):
        for images, labels in train_loader:
            loss = train_step(model, optimizer, images, labels)
            schedule.step()
        print(f"epoch {epoch}: loss {loss:.3f}, accuracy {count_correct(model, test_loader) / len(test):.1%}")


if __name__ == "__main__":
    main()
