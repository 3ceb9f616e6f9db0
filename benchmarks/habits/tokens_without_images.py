"""A loader that has no images, as many scripts have beside those that do. It must not get slower."""

import pathlib

import torch

WEIGHT = 0


def make(data: pathlib.Path, train: bool) -> dict:
    tokens = torch.arange(2048 * 128).view(2048, 128)
    return {
        "dataset": torch.utils.data.TensorDataset(tokens, tokens[:, 0]),
        "batch_size": 8,
        "shuffle": train,
    }
