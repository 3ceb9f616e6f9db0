"""A cached kernel is the one that today's source, argument types and CPU would compile to."""

import shutil
import sys

import pytest
from support import ROOT, run_python

ADD = """
from feedline.kernels.jit import with_gil
from feedline.kernels.deep.er.middle import STEP

@with_gil
def add(x):
    return x + STEP
"""
RUN = """
    from feedline.kernels.adding import add
    print(add(1), add(0.5), sum(add.stats.cache_hits.values()))
"""


def install(folder, step=1):
    """A copy of the package, with a kernel whose constant lies two imports and two folders away."""
    ignored = shutil.ignore_patterns("__pycache__")
    kernels = shutil.copytree(ROOT / "src/feedline", folder / "feedline", ignore=ignored) / "kernels"
    (kernels / "deep/er").mkdir(parents=True)
    (kernels / "deep/__init__.py").touch()
    (kernels / "deep/er/__init__.py").touch()
    (kernels / "adding.py").write_text(ADD)
    (kernels / "deep/er/middle.py").write_text("from ..steps import STEP")
    (kernels / "deep/steps.py").write_text(f"STEP = {step}")
    return kernels


def run(kernels, code=RUN, cache="", **more):
    env = {
        "PYTHONPATH": str(kernels.parents[1]),
        "NUMBA_CACHE_DIR": str(cache),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    return run_python(code, env=env | more).stdout.strip()


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_an_upgrade_on_a_full_disk_leaves_no_old_code(tmp_path):
    kernels = install(tmp_path)
    assert run(kernels) == "2 1.5 0"
    (kernels / "deep/steps.py").write_text("STEP = 2")
    full = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    assert run(kernels, full + RUN) == "3 2.5 0"
    assert run(kernels) == "3 2.5 0"
    assert len(list((kernels / "__pycache__").glob("*.kernel"))) == 2


def test_installs_share_a_folder_and_trust_no_file_by_its_name(tmp_path):
    first, second, cache = install(tmp_path / "a"), install(tmp_path / "b"), tmp_path / "cache"
    (second / "deep/unused.py").write_text("STEP = 5")
    assert run(first, cache=cache) == "2 1.5 0"
    one, other = cache.rglob("*.kernel")
    assert run(install(tmp_path / "c", step=2), cache=cache) == "3 2.5 0"
    assert run(second, cache=cache) == "2 1.5 2"
    other.write_bytes(content := one.read_bytes())
    one.write_bytes(content[:900] + bytes([content[900] ^ 1]) + content[901:])
    assert run(second, cache=cache) == "2 1.5 0"


def test_every_form_of_import_is_followed(tmp_path):
    forms = [
        "import feedline.kernels.deep.steps",
        "import os, feedline.kernels.deep.steps as steps",
        "from feedline.kernels.deep import er, steps as other",
        "from feedline.kernels.deep.steps import *",
        "from feedline.kernels.deep import (\n    er,  # (a remark)\n    steps,\n)",
        "from feedline.kernels.deep import er, \\\n    steps",
        "from feedline.kernels import deep",
        "from feedline import kernels",
        "from . import adding",
        "def later():\n    from .deep.steps import STEP",
        "from feedline.kernels.deep import er",
        '"""\nimport no kernels here\n"""\nfrom feedline.kernels import jit',
    ]
    kernels = install(tmp_path)
    for number, form in enumerate(forms):
        (kernels / f"form{number}.py").write_text(f"{form}\ndef function(): pass")
    script = f"""
        import hashlib, importlib
        from feedline.kernels.compiling.sources import hash_sources
        for number in range({len(forms)}):
            function = importlib.import_module(f"feedline.kernels.form{{number}}").function
            print(hashlib.sha256(b"STEP = 1").digest() in hash_sources(function))
    """
    assert run(kernels, script).split() == ["True"] * (len(forms) - 1) + ["False"]


def test_a_generic_kernel_serves_a_better_processor_but_not_the_reverse(tmp_path):
    kernels, generic = install(tmp_path), {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert run(kernels, cache=tmp_path / "own") == "2 1.5 0"
    assert run(kernels, cache=tmp_path / "own", **generic) == "2 1.5 0"
    assert run(kernels, cache=tmp_path / "image", **generic) == "2 1.5 0"
    assert run(kernels, cache=tmp_path / "image") == "2 1.5 2"
