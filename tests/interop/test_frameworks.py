"""The DataLoader under the real Accelerate, Trainer, Keras and Lightning."""

import os
import re
import runpy
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, noise, reference, run_python
from support.loading import LOOPBACK

import feedline as fl
from feedline import transforms as T

os.environ |= {"KERAS_BACKEND": "torch", "HF_HUB_DISABLE_TELEMETRY": "1"}
torch, DataLoader = reference("torch"), reference("torchvision") and reference("feedline.torch").DataLoader
pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::torch", "ignore:::keras", "ignore:::transformers"
)


@pytest.fixture(autouse=True)
def as_if_alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    threads, environment = torch.get_num_threads(), os.environ.copy()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    os.environ.clear()
    os.environ.update(environment)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    for number in range(13):
        (folder := tmp_path / "photos" / "rgb"[number % 3]).mkdir(parents=True, exist_ok=True)
        colour = 200 * np.eye(3, dtype=np.uint8)[number % 3]
        Image.fromarray(colour + noise(40, 50, 3, seed=number) // 8).save(folder / f"{number}.jpg")

    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "photos", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    return example


def test_accelerate(run):
    reference("accelerate")
    assert run("with_accelerate.py", "--epochs", 4, "--size", 16, "--batch-size", 3) == "13 of 13 correct"


def test_a_prepared_loader_is_fused_and_reaches_the_device(run):
    from torchvision import datasets, transforms

    accelerate = reference("accelerate")
    dataset = datasets.ImageFolder(
        "photos", transforms.Compose([transforms.RandomCrop(5), transforms.ToTensor()])
    )
    accelerate.Accelerator()
    loader = accelerate.data_loader.prepare_data_loader(
        DataLoader(dataset, 4), torch.device("meta"), put_on_device=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(transforms.RandomCrop, "forward")
        assert [(len(images), images.device.type) for images, _ in loader] == [(4, "meta")] * 3 + [
            (1, "meta")
        ]
    loader.dataset.transform = lambda image: torch.zeros(2)
    assert (next(iter(loader))[0].shape, loader.dataset.classes) == ((4, 2), ["b", "g", "r"])


@pytest.mark.parametrize("workers", [0, 1])
def test_each_pass_of_a_prepared_loader_has_fresh_draws(workers):
    accelerator = reference("accelerate").Accelerator(cpu=True)
    steps = T.ByEpoch({0: T.RandomCrop(4), 9: T.RandomCrop(5)})
    rows = fl.from_arrays({"image": noise(8, 30, 30, 3)}).map(steps)
    first, second = (accelerator.prepare(DataLoader(rows, 4, num_workers=workers)) for _ in range(2))
    assert len({next(iter(loader))["image"].numpy().tobytes() for loader in (first, first, second)}) == 3
    first.set_epoch(9)
    assert (first.dataset, next(iter(first))["image"].shape[1]) == (rows, 5)
    assert not hasattr(accelerator.prepare(torch.utils.data.DataLoader(rows, 4)), "explain")


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_accelerate_and_trainer_on_two_ranks(tmp_path):
    reference("accelerate"), reference("transformers")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [
        sys.executable,
        *torchrun.split(),
        "--local-addr",
        "127.0.0.1",
        *("-m", "feedline.torch", ROOT / "tests/interop/two_ranks.py"),
        tmp_path,
    ]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_trainer_resumes_in_mid_epoch(run):
    transformers, _ = reference("transformers"), reference("accelerate")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(
        "model"
    )
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("model")
    code = """
        import runpy, sys, transformers
        seen, step, example = [], transformers.Trainer.training_step, sys.argv[1]

        def watched(trainer, model, batch, *more):
            seen.append(batch["pixel_values"].numpy().tobytes())
            return step(trainer, model, batch, *more)

        transformers.Trainer.training_step = watched
        for more in "", "--resume runs/checkpoint-6":
            sys.argv[1:] = f"photos --model model --output runs --batch-size 4 --save-every 6 {more}".split()
            runpy.run_path(example, run_name="__main__")
        assert (len(seen), len({*seen}), seen[6:12]) == (18, 12, seen[12:])
    """
    run_python(code, ROOT / "examples/with_trainer.py")  # apart, as it installs our loader for good


def test_keras(run):
    keras = reference("keras")
    assert run("with_keras.py", "--size", 16, "--batch-size", 4) == "accuracy 100.0%"
    (model := keras.Sequential([keras.layers.Dense(1)])).compile(loss="mse")
    with pytest.raises(ValueError, match="use feedline.torch.DataLoader"):
        model.fit(fl.Loader(fl.open("photos"), 4))


def test_lightning(run):
    reference("lightning")
    printed = run("with_lightning.py", "--size", 16, "--epochs", 6, "--overfit-batches", 1)
    assert float(re.search(r"loss ([\d.]+)$", printed)[1]) < 0.5


def fitted(resume=None, **options):
    lightning, seen = reference("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, _):
            seen.append((batch["row"].tolist(), batch["image"].numpy().tobytes()))
            return self.layer(batch["image"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    rows = fl.from_arrays({"image": noise(13, 9, 9, 3), "row": np.arange(13)}).map(
        [T.RandomCrop(4), T.ToTensor()]
    )
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=saver, logger=False, **options)
    trainer.fit(
        Model(), DataLoader(rows, 4, True, generator=torch.Generator().manual_seed(0)), ckpt_path=resume
    )
    return seen


@pytest.mark.parametrize("step", [2, 4, 6])  # an epoch has 4
def test_lightning_resumes(step):
    assert fitted()[step:] == fitted(f"step={step}.ckpt")


def test_lightning_overfits_the_same_rows():
    assert [rows for rows, _ in fitted(overfit_batches=1)] == [[0, 1, 2, 3]] * 3
