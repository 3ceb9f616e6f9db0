"""Streams, events and pinned memory: on a model of CUDA, and on a GPU if there is one."""

import contextlib
import threading
import types

import pytest
from support import reference
from support.loading import RECIPE, pictures

import feedline as fl
from feedline import transforms as T


class Stream:
    def __init__(self, device=None):
        self.device, self.queued, self.waited_for, self.copies = device, 0, 0, 0

    def record_event(self):
        return self.queued

    def wait_event(self, event):
        self.waited_for = event


@pytest.fixture
def cuda(monkeypatch):
    """A GPU whose memory is the CPU's. It notes which stream made each block, and after how much work."""
    torch = reference("torch")
    empty, gpu = torch.empty, torch.device("cuda", 1)
    model = types.SimpleNamespace(current=Stream(), side=None, made={}, recorded={}, pinned={}, pinners=set())
    thread = threading.local()

    def block(tensor):
        return tensor.untyped_storage().data_ptr()

    @contextlib.contextmanager
    def setting(owner, name, value):
        before = getattr(owner, name, None)
        setattr(owner, name, value)
        yield
        setattr(owner, name, before)

    def new_stream(device):
        assert (device, model.side) == (gpu, None)
        model.side = Stream(device)
        return model.side

    def on_stream(stream):
        assert (
            getattr(thread, "device", None) == gpu
        )  # or torch goes back to GPU 0, and makes a context there
        return setting(model, "current", stream)

    def pinning_empty(*arguments, pin_memory=False, **keywords):
        tensor = empty(*arguments, **keywords)
        if pin_memory:
            assert thread.device == gpu
            model.pinned[block(tensor)] = tensor  # which is kept, so that no address comes twice
            model.pinners.add(threading.current_thread())
        return tensor

    class Gpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            keywords = keywords or {}
            if function is torch.Tensor.to and arguments[1] == gpu:
                assert block(arguments[0]) in model.pinned
                assert keywords == {"non_blocking": True}
                model.current.copies += arguments[0].nbytes
                result = arguments[0].clone()
            elif keywords.get("device") == gpu:
                result = function(*arguments, **keywords | {"device": "cpu"})
            else:
                result = function(*arguments, **keywords)
                if not any(torch.is_tensor(each) and block(each) in model.made for each in arguments):
                    return result
            if torch.is_tensor(result) and block(result) not in model.made:
                model.current.queued += 1
                model.made[block(result)] = result, model.current, model.current.queued
            return result

    for name, stand_in in {
        "device_count": lambda: 2,
        "current_device": lambda: 1,
        "Stream": new_stream,
        "current_stream": lambda device: model.current,
        "stream": on_stream,
        "device": lambda device: setting(thread, "device", device),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "empty", pinning_empty)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda self, stream: model.recorded.update({block(self): stream})
    )
    model.block = block
    with Gpu():
        yield model


@pytest.mark.parametrize("resident", [False, True])
def test_each_batch_is_made_aside_one_ahead_and_handed_over_safely(cuda, resident):
    torch = reference("torch")
    dataset = pictures(200).map([*RECIPE, T.RandomErasing(value="random"), T.TypeCast("bfloat16")])
    loader = fl.Loader(dataset, 4, seed=0, workers=2, output="torch", device="cuda", resident=resident)
    assert cuda.side is None  # the launcher may not have chosen the device yet
    default, batches, is_ahead = cuda.current, [], []
    for batch in loader:
        assert cuda.current is default
        for tensor in batch.values():
            _, stream, ready_after = cuda.made[cuda.block(tensor)]
            assert stream is cuda.side
            assert ready_after <= default.waited_for
            assert cuda.recorded[cuda.block(tensor)] is default
        is_ahead.append(default.waited_for < cuda.side.queued)
        batches.append(batch)
    assert default.queued == 0
    assert is_ahead == [True] * (48 if resident else 49) + [False] * (2 if resident else 1)
    assert cuda.pinners - {threading.current_thread()}
    torch.testing.assert_close(batches, list(fl.Loader(dataset, 4, seed=0, output="torch")), rtol=0, atol=0)


def test_a_quarter_of_the_bytes_travel(cuda):
    loader = fl.Loader(pictures(40).map(RECIPE).keep("image"), 4, output="torch", device="cuda")
    list(loader)
    cuda.side.copies = 0
    assert sum(batch["image"].nbytes for batch in loader) == 4 * cuda.side.copies


def test_the_stream_that_waits_is_the_one_current_when_the_batch_is_taken(cuda):
    batches = iter(fl.Loader(pictures(40).map(RECIPE), 4, output="torch", device="cuda"))
    next(batches)
    cuda.current = other = Stream()
    assert cuda.recorded[cuda.block(next(batches)["image"])] is other
    assert other.waited_for


@pytest.mark.parametrize("resident", [False, True])
def test_on_a_real_gpu_a_slow_consumer_sees_no_reused_memory(resident):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    dataset = pictures(4096, 64, 64).map([T.RandomCrop(56), T.ToTensor()])
    arguments = {"shuffle": True, "seed": 0, "output": "torch", "as_tuple": "image"}
    copies = []
    for (images,) in fl.Loader(dataset, 64, device="cuda", resident=resident, **arguments):
        torch.cuda._sleep(20_000_000)  # the batch is dropped long before the GPU reads it
        copies.append(images.clone())
    expected = [images for (images,) in fl.Loader(dataset, 64, **arguments)]
    torch.testing.assert_close(copies, expected, check_device=False)
