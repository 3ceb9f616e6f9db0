"""Fine-tune a ResNet-18 on a folder that has a folder of images for each class.

python examples/finetune.py photos --weights IMAGENET1K_V1
"""

import argparse

import torch
import torchvision
from cifar10_torch import count_correct, train_step

import feedline as fl
from feedline import transforms as T

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--weights", help="for torchvision to download; without them it starts from nothing")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else None)
    options = parser.parse_args()

    photos = fl.image_folder(options.folder)
    train, held_out = photos.split([0.8, 0.2], stratify="label")
    convert = [T.ToTensor(), T.Normalize(MEAN, STD)]
    train = train.map([T.RandomResizedCrop(options.size), T.RandomHorizontalFlip(), *convert])
    # Nothing before the cache is random, so each held-out photo is decoded once.
    held_out = (
        held_out.map([T.Resize(options.size * 8 // 7), T.CenterCrop(options.size)]).cache().map(convert)
    )

    delivery = {"output": "torch", "device": options.device, "as_tuple": ("image", "label")}
    batch_size = min(options.batch_size, len(train))
    train_loader = fl.Loader(train, batch_size, shuffle=True, seed=0, last="drop", **delivery)
    held_out_loader = fl.Loader(held_out, batch_size, **delivery)
    print(f"{len(train)} photos to train on and {len(held_out)} held out, of {', '.join(photos.classes)}")

    torch.manual_seed(0)
    model = torchvision.models.resnet18(weights=options.weights)
    model.fc = torch.nn.Linear(model.fc.in_features, len(photos.classes))
    optimizer = torch.optim.SGD(model.to(options.device).parameters(), lr=3e-3, momentum=0.9)
    for epoch in range(options.epochs):
        for images, labels in train_loader:
            loss = train_step(model, optimizer, images, labels)
        accuracy = count_correct(model, held_out_loader) / len(held_out)
        print(f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
