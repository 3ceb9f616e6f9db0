"""What an installed feedline is like: light to import, typed, and able to run from a read-only place."""

import graphlib
import inspect
import os
import re
import shutil
import sys
import tomllib

import grimp
import pytest
from support import ROOT, run_python

import feedline as fl
from feedline import transforms as T

FIRST_BATCH = """
    import sys, numpy as np, feedline as fl
    from feedline import transforms as T
    rows = fl.from_arrays({"image": np.full((4, 8, 8, 3), 255, np.uint8)})
    batch = fl.Loader(rows.map([T.RandomHorizontalFlip(), T.ToTensor()]), 4).peek()
    assert np.allclose(batch["image"], 1)
"""


def modules_after(code):
    return set(run_python(f"{code}\n    import sys; print(*sys.modules)").stdout.split())


def test_no_files_import_each_other_in_a_circle():
    """Lazy and typing-only imports count. import-linter's own contract for this overlooks `__init__.py`."""
    graph = grimp.build_graph("feedline", cache_dir=None)
    (layers,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    for listed in layers["ignored_imports"]:
        importer, imported = listed.split(" -> ")
        graph.remove_import(importer=importer, imported=imported)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 100  # a CycleError names the circle


def test_no_file_imports_the_public_names():
    """That would be a circle, but the graph cannot see it, as `__init__.py` takes its imports from the stub."""
    assert not grimp.build_graph("feedline", cache_dir=None).find_modules_that_directly_import("feedline")


def test_a_star_import_gives_the_public_names_but_open():
    for module, names in (fl, {*dir(fl)} - {"open"}), (T, {*T.__all__}):
        exec(f"from {module.__name__} import *", scope := {})
        assert scope.keys() - {"__builtins__"} == names


def test_importing_loads_nothing_heavy():
    assert not {"numpy", "numba", "pydantic", "PIL"} & modules_after("    import feedline")


def test_building_transforms_does_not_load_numba():
    assert "numba" not in modules_after("    from feedline import transforms as T; T.RandomCrop(32)")


def test_a_call_on_an_array_does_not_load_torch():
    code = "    import numpy as np; from feedline import transforms as T; T.Identity()(np.zeros((2, 2, 3)))"
    assert "torch" not in modules_after(code)


def test_numpy_batches_load_no_framework():
    assert not {"torch", "jax", "ray", "pyarrow", "fsspec"} & modules_after(FIRST_BATCH)


def test_it_runs_where_no_kernel_can_be_cached(tmp_path):
    """Files stand where the cache folders would go, which stops even root."""
    package = shutil.copytree(
        ROOT / "src/feedline", tmp_path / "feedline", ignore=shutil.ignore_patterns("__pycache__")
    )
    for module in list((package / "kernels").rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    (blocked := tmp_path / "blocked").touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "below"))
    done = run_python(f"{FIRST_BATCH}    print(fl.__file__)", env={"PYTHONPATH": str(tmp_path), **homes})
    assert done.stdout.startswith(str(package))
    assert not list(tmp_path.rglob("*.kernel"))


@pytest.mark.parametrize(("module", "extra"), [("torch", "torch"), ("jax", "jax")])
def test_a_missing_extra_is_named(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"\[{extra}\]"):
        fl.Loader(fl.from_arrays({"label": [1, 2]}), 2, output=module)


def test_every_public_name_is_there_and_documented():
    reference = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    for name in dir(fl):
        assert re.search(rf"^\.\. auto\w+:: feedline\.{name}\b", reference, re.MULTILINE), name
    for module in fl, T, fl.samplers, fl.targets, fl.collate:
        for name in module.__all__:
            assert inspect.getdoc(getattr(module, name)), name


def test_editors_see_the_arguments():
    assert list(inspect.signature(T.RandomCrop).parameters)[:2] == ["size", "padding"]
    assert os.path.exists(os.path.join(os.path.dirname(fl.__file__), "py.typed"))


def test_numbas_private_names_are_in_one_file():
    private = re.compile(r"numba\.(core|np)\b|\.targetoptions|\._cache\.(has|path_of)")
    using = [path.name for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text())]
    assert using == ["numba_internals.py"]
