"""CIFAR-10 on several processes, with a checkpoint that any number of them can resume in mid-epoch.

torchrun --nproc-per-node 2 examples/ddp.py data
Stop it at any time. Then, to go on:
torchrun --nproc-per-node 3 examples/ddp.py data
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from cifar10_torch import count_correct, datasets, network, train_step

import feedline as fl


def save(parts, path):
    """Every rank's loader has the same state, so one rank saves it. A kill leaves the last file whole."""
    if dist.get_rank() == 0:
        partial = path.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that holds CIFAR-10")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    options = parser.parse_args()

    device = None
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device else "gloo")
    is_first = dist.get_rank() == 0

    # These shard by themselves. The test set is shared out exactly: no sample is repeated or dropped.
    train, test = datasets(options.data)
    delivery = {"output": "torch", "device": device, "as_tuple": ("image", "label")}
    train_loader = fl.Loader(train, options.batch_size, shuffle=True, seed=0, **delivery)
    test_loader = fl.Loader(test, 500, **delivery)

    torch.manual_seed(0)
    model = network().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": train_loader}
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        if is_first:
            print(f"resuming epoch {train_loader.epoch} at sample {saved['loader']['position']}")
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    for epoch in range(train_loader.epoch, options.epochs):
        for step, (images, labels) in enumerate(train_loader, 1):
            train_step(parallel, optimizer, images, labels)
            if step % options.save_every == 0:
                save(parts, options.checkpoint)
        save(parts, options.checkpoint)
        correct = count_correct(parallel, test_loader)
        dist.all_reduce(correct)
        if is_first:
            print(f"epoch {epoch}, on all ranks: {correct} of {len(test)} correct")

    if is_first:  # world_size=1 turns sharding off, and the bare model waits for no other rank
        correct = count_correct(model, fl.Loader(test, 500, world_size=1, **delivery))
        print(f"on rank 0 alone: {correct} of {len(test)} correct")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
