"""What `test_frameworks.py` runs on two ranks. It fails by an assertion."""

import sys

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator

import feedline as fl
from feedline import transforms as T
from feedline.torch import DataLoader

pixels = np.random.default_rng(0).integers(0, 256, (13, 9, 9, 3), np.uint8)
rows = fl.from_arrays({"image": pixels, "row": np.arange(13)}).map([T.RandomCrop(4), T.ToTensor()])


def with_accelerate():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), torch.nn.Linear(4, 1)
    loader, optimizer = DataLoader(rows, 2, shuffle=True), torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=4)  # 7 batches, 3 to a step
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    seen, stepped, rates = [], [], []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["image"]).mean())
            optimizer.step()
            scheduler.step()
        seen += accelerator.gather_for_metrics(batch["row"]).tolist()
        stepped.append(accelerator.sync_gradients)
        rates += scheduler.get_last_lr()
    assert sorted(seen) == [*range(13)], seen
    assert stepped == [False, False, True, True], stepped
    assert np.allclose(rates, [1, 1, 0.5, 0]), rates
    with pytest.raises(ValueError, match="feedline.torch.DataLoader"):
        list(accelerator.prepare(fl.Loader(rows, 2)))


class Watching(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.seen = []

    def forward(self, image, row):
        self.seen.append((row.tolist(), image.numpy().tobytes()))
        return {"loss": super().forward(image).mean()}


def trained(resume=None):
    options = {"use_cpu": True, "per_device_train_batch_size": 2, "save_steps": 6, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(sys.argv[1], num_train_epochs=3, **options)
    transformers.Trainer(model := Watching(), arguments, train_dataset=rows).train(resume)
    return model.seen


with_accelerate()
whole = trained()
torch.distributed.barrier()
assert len({images for _, images in whole}) == 12
assert trained(f"{sys.argv[1]}/checkpoint-6") == whole[6:]
torch.distributed.destroy_process_group()
