"""Calling a transform where torch is imported: tensors and `tv_tensors` come back as torchvision gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.samples import Samples
from feedline.batch.user_values import is_pil
from feedline.interop.torch.held import is_picture, layout_of_image, leaves, tv_kind
from feedline.interop.torch.sample import Sample
from feedline.interop.torch.tensors import as_tensor
from feedline.steps.branching import Branching
from feedline.steps.python import PythonStep
from feedline.steps.step import Binder, Operation, Step, called_on_columns
from feedline.steps.transform import Transform
from feedline.transforms.containers import Views
from feedline.transforms.conversion import Rescale, TypeCast
from feedline.transforms.decoding import Decode
from feedline.transforms.tensors import ToDtype, ToImage, ToPureTensor


def called(op: Operation, inputs: tuple[Any, ...], samples: Samples) -> tuple[Any, ...]:
    tensors = [value for _, value in leaves(inputs) if isinstance(value, torch.Tensor)]
    steps = op._bind(Binder(given_batch=any(each.ndim == 4 for each in tensors)))
    within = [each for step in steps for each in step.within()]
    gives_tensors = bool(tensors) or any(
        isinstance(each.op, ToImage | ToDtype | ToPureTensor) for each in within
    )
    if _are_one_sample(inputs, within, gives_tensors):
        (sample := Sample(inputs, samples)).run(steps)
        return sample.inputs
    layouts = [
        layout_of_image(each) if isinstance(each, torch.Tensor) and each.ndim == 3 else None
        for each in inputs
    ]
    results = called_on_columns(steps, inputs, samples, layouts)
    device = tensors[0].device if tensors else "cpu"
    return tuple(
        as_tensor(each).to(device) if gives_tensors and _is_numbers(each) else each for each in results
    )


def _are_one_sample(inputs: tuple[Any, ...], steps: Sequence[Step], gives_tensors: bool) -> bool:
    """Whether they are an image and what goes with it, and not a column each, as for `Concatenate`."""
    values = [value for _, value in leaves(inputs)]
    ops = [step.op for step in steps if isinstance(step.op, Transform)]
    if any(op._across_batch for op in ops) or any(tv_kind(each) not in (None, "Image") for each in values):
        return True
    if any(isinstance(step.op, Views | Decode) for step in steps) or not all(
        op._column_by_column for op in ops
    ):
        return False
    if any(map(tv_kind, values)):
        return True
    if all(isinstance(op, TypeCast | Rescale) for op in ops):
        return False
    first, *others = [each for each in values if is_picture(each)] or [None]
    if first is None:
        return False
    if any(isinstance(each, Mapping) for each in inputs):
        return True
    if not all(
        isinstance(each, torch.Tensor) and each.shape[1:] == (4,) for each in others
    ):  # boxes, unwrapped
        return False
    begins_in_python = isinstance(next(step for step in steps if not isinstance(step, Branching)), PythonStep)
    return gives_tensors or (is_pil(first) and len(values) > 1 and not begins_in_python)


def _is_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "SUO"
