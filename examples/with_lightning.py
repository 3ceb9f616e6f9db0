"""Lightning on any dataset that feedline opens. It adds its own sampler on several devices, and saves the position.

python examples/with_lightning.py photos [--overfit-batches 1]
"""

import argparse

import lightning
import torch
from torchvision.models import resnet18

import feedline as fl
from feedline import transforms as T
from feedline.torch import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = resnet18(num_classes=classes)

    def training_step(self, batch, _):
        self.log(
            "loss", loss := torch.nn.functional.cross_entropy(self.network(batch["image"]), batch["label"])
        )
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--overfit-batches", type=int, default=0)
    options = parser.parse_args()

    lightning.seed_everything(0)
    train = fl.open(options.data).map(
        [T.RandomResizedCrop(options.size), T.RandomHorizontalFlip(), T.ToTensor()]
    )
    trainer = lightning.Trainer(
        max_epochs=options.epochs, overfit_batches=options.overfit_batches, logger=False
    )
    trainer.fit(Classifier(len(train.classes)), DataLoader(train, 32, shuffle=True))
    print(f"loss {trainer.callback_metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
