"""An ordinary Accelerate script on an image folder. Only the import of DataLoader is feedline's.

accelerate launch examples/with_accelerate.py photos
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torchvision import datasets, models
from torchvision.transforms import v2

from feedline.torch import DataLoader


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=224)
    options, accelerator = parser.parse_args(), Accelerator(gradient_accumulation_steps=2)
    set_seed(0)

    def loader(*steps, **more):
        transform = v2.Compose([v2.ToImage(), *steps, v2.ToDtype(torch.float32, scale=True)])
        return DataLoader(datasets.ImageFolder(options.folder, transform), options.batch_size, **more)

    train = loader(v2.RandomResizedCrop(options.size), v2.RandomHorizontalFlip(), shuffle=True)
    val = loader(v2.Resize(options.size), v2.CenterCrop(options.size))
    model = models.resnet18(
        num_classes=len(train.dataset.classes), norm_layer=lambda n: torch.nn.GroupNorm(8, n)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    model, optimizer, train, val = accelerator.prepare(model, optimizer, train, val)
    for _ in range(options.epochs):
        for images, labels in train:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
                optimizer.step()
                optimizer.zero_grad()
    with torch.no_grad():
        hits = torch.cat([accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in val])
    accelerator.print(f"{hits.sum()} of {len(hits)} correct")


if __name__ == "__main__":
    main()
