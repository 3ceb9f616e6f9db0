"""`python -m feedline.torch` and `install()`, each in a process of its own."""

import os
import subprocess
import sys

import pytest
from support import run_python
from support.dataloading import write_photos

SCRIPT = """
import os, sys
assert "torch" not in sys.modules and "numpy" not in sys.modules or __name__ != "__main__"
import torch
from PIL import Image
from torch.utils.data.dataloader import DataLoader
from torchvision import datasets, transforms
from neighbour import SIDE

class Own(datasets.ImageFolder):
    def __getitem__(self, index):
        return super().__getitem__(index)[0]

def report(rank):
    print("child", hasattr(DataLoader, "explain"), file=sys.stderr)

if __name__ == "__main__":
    steps = transforms.Compose([transforms.RandomResizedCrop(SIDE), transforms.ToTensor()])
    print(sys.argv, __file__, __doc__)
    torch.manual_seed(0)
    print([images.sum().item() for images, _ in DataLoader(datasets.ImageFolder("photos", steps), 5)])
    for context in sys.argv[1].split(","):
        loader = torch.utils.data.DataLoader(Own("photos", steps), 5, num_workers=1, multiprocessing_context=context)
        print([images.sum().item() for images in loader])
        print(getattr(loader, "explain", str)(), file=sys.stderr)
    torch.multiprocessing.spawn(report)
    sys.exit(3)
"""


def run(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=280
    )


def test_a_script_runs_as_it_would_but_with_our_loader(tmp_path):
    (tmp_path / "photos").mkdir(), (tmp_path / "code").mkdir()
    write_photos(tmp_path / "photos")
    (tmp_path / "code/train.py").write_text(SCRIPT)
    (tmp_path / "code/neighbour.py").write_text("SIDE = 80")
    contexts = "fork,forkserver,spawn" if os.name == "posix" else "spawn"
    arguments = "code/train.py", contexts, "--no-fuse", "-m"
    theirs, ours = run(tmp_path, *arguments), run(tmp_path, "-m", "feedline.torch", "--no-fuse", *arguments)
    assert (ours.returncode, ours.stdout) == (3, theirs.stdout), ours.stderr
    assert ours.stderr.count("1 worker processes") == len(contexts.split(","))
    assert "child True" in ours.stderr


def test_a_module_keeps_its_package(tmp_path):
    (package := tmp_path / "training").mkdir()
    (package / "data.py").write_text("from torch.utils.data import DataLoader")
    (package / "__main__.py").write_text(
        "import sys\nfrom .data import DataLoader\nprint(DataLoader.fuse, sys.argv[1:])"
    )
    done = run(
        tmp_path, "-W", "error::ImportWarning", "-m", "feedline.torch", "-m", "training", "--epochs", "2"
    )
    assert done.stdout == "None ['--epochs', '2']\n", done.stderr


@pytest.mark.parametrize(
    ("arguments", "says"),
    [([], "name the script"), (["absent.py"], "no file"), (["-m", "absent"], "no module")],
)
def test_a_wrong_command_is_explained(tmp_path, arguments, says):
    done = run(tmp_path, "-m", "feedline.torch", *arguments)
    assert (done.returncode > 0, says in done.stderr, "Traceback" in done.stderr) == (True, True, False)


def test_install_reaches_what_exists_already():
    run_python("""
        import pickle, torch, feedline.torch
        from torch.utils.data import DataLoader

        class Own(DataLoader):
            def __init__(self):
                super().__init__(range(4), 2)

        loaders = [DataLoader(range(4), 2), Own()]
        feedline.torch.install(), feedline.torch.install()
        assert DataLoader is torch.utils.data.DataLoader is feedline.torch.DataLoader
        for loader in *loaders, Own(), pickle.loads(pickle.dumps(loaders[0])):
            assert isinstance(loader, DataLoader) and "range is not one" in loader.explain()
            assert torch.cat([*loader]).tolist() == [0, 1, 2, 3]
    """)


def test_a_script_has_no_package(tmp_path):
    (tmp_path / "train.py").write_text("print(__package__)")
    assert run(tmp_path, "-m", "feedline.torch", "train.py").stdout == "None\n"
