"""Running a script as Python would, but with our DataLoader installed from the moment that it imports torch."""

import argparse
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_VARIABLE = "FEEDLINE_SCRIPT"
_RELAUNCHER = "feedline.torch._relaunch"


def launch(namespace: dict[str, Any]) -> None:
    """Run the script that the command line names, in the namespace of `__main__`."""
    parser = argparse.ArgumentParser(
        "python -m feedline.torch",
        description="Run a PyTorch script, unedited, with feedline's DataLoader in place of torch's.",
    )
    parser.add_argument(
        "--no-fuse", action="store_true", help="keep torch's very random numbers, as fuse=False does"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the script is the name of a module"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    # torch.distributed.launch puts this before the script's name.
    rank = (
        [sys.argv.pop(1)]
        if sys.argv[1:] and sys.argv[1].startswith(("--local-rank=", "--local_rank="))
        else []
    )
    options = parser.parse_args()
    if not options.command:
        parser.error("name the script to run, as in: python -m feedline.torch train.py --epochs 5")
    script, *arguments = options.command
    if not (options.is_module or os.path.isfile(script)):
        parser.error(f"there is no file {script!r}. For a module, put -m before its name")
    sys.argv[:] = [script, *rank, *arguments]
    target = script if options.is_module else os.path.abspath(script)
    os.environ[_VARIABLE] = json.dumps([target, options.is_module, options.no_fuse])
    run_script(namespace)


def run_script(namespace: dict[str, Any]) -> None:
    """Run the script that `launch` noted in the environment. `namespace` is that of the main module."""
    path, is_module, no_fuse = json.loads(os.environ[_VARIABLE])
    _install_with_torch(fuse=False if no_fuse else None)
    spec, package = _MainSpec(_RELAUNCHER, None, loader_state=namespace), None
    if is_module:
        found = _find_main_module(path)
        path, package = str(found.origin), found.parent or ""
    elif namespace["__name__"] == "__main__" and not sys.flags.safe_path:  # a spawned child has its parent's
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if os.path.abspath(sys.argv[0]) != path:
        sys.argv[0] = path
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    for name in [name for name in namespace if not name.startswith("__")]:
        del namespace[name]
    namespace.update(__file__=path, __doc__=None, __loader__=loader, __package__=package, __spec__=spec)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)


class _MainSpec(importlib.machinery.ModuleSpec):
    """Names our relauncher to those who start the main module again, and the script's package to its imports."""

    @property
    def parent(self) -> str:
        return str(self.loader_state["__package__"] or "")


def _find_main_module(name: str) -> importlib.machinery.ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if not (spec and spec.has_location):
        sys.exit(f"python -m feedline.torch: there is no module {name!r} to run")
    return spec


def _install_with_torch(fuse: bool | None) -> None:
    """Install now, or else right after torch is imported. Scripts set variables such as OMP_NUM_THREADS before that."""

    def install() -> None:
        importlib.import_module("feedline.interop.dataloader.install").install(fuse=fuse)

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
            others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
            spec: Any = next(filter(None, others), None) if name == "torch" else None
            if spec is None:
                return None
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                install()

            spec.loader.exec_module = execute_and_install
            return spec

    if "torch" in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, Finder())
