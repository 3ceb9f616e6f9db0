"""NumPy arrays as torch tensors that share their memory."""

from typing import Any

import numpy as np
import torch

from feedline.core.spec import Array


def as_tensor(array: Array) -> torch.Tensor:
    """Wrap an array without copying it. The tensor keeps the array alive, so its buffer is not recycled."""
    if array.dtype.type.__name__ == "bfloat16":  # `dtype.name` takes longer than all the rest
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return as_tensor(np.empty(1, dtype)).dtype
