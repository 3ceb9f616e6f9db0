"""The examples, on small sets whose classes are colours, so that a few steps are enough to learn them."""

import os
import re
import runpy
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, noise, reference, write_scenes
from support.annotated import write_coco, write_yolo
from support.loading import LOOPBACK

os.environ["JAX_PLATFORMS"] = "cpu"
EXAMPLES = ROOT / "examples"
COLOURS = np.array([(200, 0, 0), (0, 200, 0), (0, 0, 200)], np.uint8)


@pytest.fixture
def cifar(tmp_path):
    for name, count in [*((f"data_batch_{number}", 32) for number in range(1, 6)), ("test_batch", 31)]:
        labels = (np.arange(count) % 3).astype(np.uint8)
        pixels = COLOURS[labels].repeat(1024, axis=1) + noise(count, 3072) // 8
        np.column_stack([labels, pixels]).tofile(tmp_path / f"{name}.bin")
    return tmp_path


@pytest.fixture
def run(monkeypatch, capsys):
    def example(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return example


@pytest.fixture
def one_thread():
    torch = reference("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("more", [[], ["--device", "cpu", "--resident"]])
def test_cifar10_in_torch(run, cifar, one_thread, more):
    printed = run("cifar10_torch.py", cifar, "--epochs", 1, "--batch-size", 8, *more)
    assert printed.endswith("accuracy 100.0%\n")


def test_cifar10_in_jax(run, cifar):
    reference("jax")
    assert run("cifar10_jax.py", cifar, "--epochs", 1, "--batch-size", 8).endswith("accuracy 100.0%\n")


def test_fine_tuning(run, tmp_path, one_thread):
    reference("torchvision")
    for name, colour in zip(["red", "green", "blue"], COLOURS, strict=True):
        (tmp_path / name).mkdir()
        for number in range(5):
            Image.fromarray(colour + noise(40 + number, 50, 3) // 8).save(tmp_path / name / f"{number}.jpg")
    heading, *epochs = run("finetune.py", tmp_path, "--epochs", 3, "--size", 32).splitlines()
    assert heading == "12 photos to train on and 3 held out, of blue, green, red"
    losses = [float(re.search(r"loss ([\d.]+),", line)[1]) for line in epochs]
    assert losses[2] < losses[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_ddp_under_torchrun_and_then_resumed_alone(cifar):
    reference("torch")

    def launched(*launcher, epochs, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = [
            "--checkpoint",
            cifar / "last.pt",
            "--epochs",
            epochs,
            "--batch-size",
            4,
            "--save-every",
            7,
        ]
        launcher = [part.format(port=port) for part in launcher]
        done = subprocess.run(
            [sys.executable, *launcher, *map(str, [EXAMPLES / "ddp.py", cifar, *options])],
            env=os.environ | LOOPBACK | {"MASTER_PORT": str(port)} | variables,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    torchrun = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1"
    assert launched("-m", *torchrun.split(), "--master-port={port}", epochs=1) == [
        "epoch 0, on all ranks: 31 of 31 correct",
        "on rank 0 alone: 31 of 31 correct",
    ]
    assert launched(epochs=2, RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")[:2] == [
        "resuming epoch 1 at sample 0",
        "epoch 1, on all ranks: 31 of 31 correct",
    ]


def test_segmentation(run, tmp_path):
    reference("torch")
    write_scenes(tmp_path)
    printed = run("segmentation.py", tmp_path / "images", tmp_path / "masks", "--classes", 3, "--epochs", 25)
    assert float(re.search(r"mIoU ([\d.]+)%", printed)[1]) > 60


def losses_in(printed):
    return [*map(float, re.findall(r"epoch \d+: loss ([\d.]+)", printed))]


def test_mask_rcnn(run, tmp_path, one_thread):
    reference("torchvision")
    small = ["--size", 64, "--backbone", "resnet18", "--proposals", 4, "--epochs", 2]
    first, second = losses_in(run("mask_rcnn.py", *write_coco(tmp_path, 4), *small))
    assert second < first


def test_detr(run, tmp_path, one_thread):
    transformers, _ = reference("transformers"), reference("pycocotools")
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {
        "d_model": 32,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=6, num_labels=6, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "model")
    small = ["--model", tmp_path / "model", "--size", 64, "--epochs", 6, "--rate", 3e-3]
    printed = run("detr.py", *write_coco(tmp_path), *small)
    assert losses_in(printed)[-1] < losses_in(printed)[0]
    assert re.search(r"mAP [01]\.\d{4}\n$", printed)


def test_yolos_flat_layout(run, tmp_path, one_thread):
    reference("torchvision")
    losses = losses_in(run("yolo.py", write_yolo(tmp_path), "--size", 96, "--epochs", 20, "--batch-size", 4))
    assert losses[-1] < losses[0] / 2
