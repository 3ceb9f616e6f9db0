"""`ds[i]` and a direct call take a batch's fused route, unless its kernels are still compiling."""

import numpy as np
import pytest
from support import noise

import feedline as fl
from feedline import transforms as T
from feedline.engine.output_writer import OutputWriter
from feedline.kernels.compiling import background, catalogue

IMAGE = noise(37, 53, 3)
STEPS = T.Compose([T.Resize((19, 23)), T.CenterCrop(17), T.ToTensor(), T.Normalize([0.4] * 3, [0.3] * 3)])


def call_on_tensor():
    torch = pytest.importorskip("torch")
    return STEPS(torch.from_numpy(IMAGE).permute(2, 0, 1))


ROUTES = {
    "row": lambda: fl.from_arrays({"image": IMAGE[None]}).map(STEPS)[0]["image"],
    "array": lambda: STEPS(IMAGE),
    "tensor": call_on_tensor,
}


@pytest.mark.parametrize("route", ROUTES)
def test_one_sample_is_fused_once_its_kernels_are_there_with_the_same_bytes(route, monkeypatch):
    finished, finish = [], OutputWriter.finish
    monkeypatch.setattr(OutputWriter, "finish", lambda self: finished.append(self) or finish(self))
    monkeypatch.setattr(background, "are_scheduled_ready", lambda: False)
    unfused, _ = (np.asarray(ROUTES[route]()) for _ in range(2))
    assert not finished
    monkeypatch.setattr(background, "are_scheduled_ready", lambda: True)
    assert np.asarray(ROUTES[route]()).tobytes() == unfused.tobytes()
    assert finished


def test_a_transform_that_is_called_again_is_not_given_another_ones_plan():
    for size in range(1, 300):
        resize = T.Resize((size, 2))
        assert resize(IMAGE).shape == resize(IMAGE).shape == (size, 2, 3)


def test_kernels_that_no_compiler_will_make_are_not_ready(monkeypatch):
    for name, value in {"_scheduled": ["resize."], "_ready": set(), "_next_check": {}}.items():
        monkeypatch.setattr(background, name, value)
    monkeypatch.setattr(background, "is_compiling", lambda prefix: False)
    monkeypatch.setattr(catalogue, "find_uncompiled", list)
    assert not background.are_scheduled_ready()
    monkeypatch.setattr(catalogue, "find_uncompiled", lambda prefixes: [])
    background._next_check.clear()
    assert background.are_scheduled_ready()
