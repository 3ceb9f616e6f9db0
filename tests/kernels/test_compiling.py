"""The first run: what is compiled where, what the user is told, and what is left behind."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
import tomllib

import psutil
import pytest
import signatures
from PIL import Image
from support import ROOT, assert_same, joined, noise, run_python

import feedline as fl
from feedline import transforms as T
from feedline.kernels.compiling import background, catalogue
from feedline.kernels.compiling.disk_cache import find_folders
from feedline.tools.compile import compile_all

PHOTOS = """
    import sys, psutil, feedline as fl
    from feedline import transforms as T
    photos = fl.image_folder(sys.argv[1]).map([T.RandomResizedCrop(16), T.ToTensor()])
    fl.Loader(photos, 4, shuffle=True, seed=0).peek()
    print(*(child.pid for child in psutil.Process().children()), flush=True)
"""
SMALL_KERNEL = next(line for line in catalogue.read_lines() if line.startswith("views."))


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(8):
        picture = Image.fromarray(noise(41 + number, 67 - number, 3, seed=number))
        picture.save(
            folder / f"{number}.{'png' if number % 3 == 0 else 'jpg'}", subsampling=number % 4 // 2 * 2
        )
    return folder


@pytest.fixture
def without_decoders(photos, tmp_path):
    """The settings of a process whose cache has what `PHOTOS` needs, but for the decoders."""
    run_python(PHOTOS, photos)
    decoders = shutil.ignore_patterns("jpeg.*", "png.*", "announced", "*.lock")
    shutil.copytree(find_folders().writable, tmp_path / "kernels/feedline", ignore=decoders)
    return {"NUMBA_CACHE_DIR": str(tmp_path / "kernels"), "FEEDLINE_BACKGROUND_COMPILE": "1"}


def test_the_catalogue_has_every_kernel_and_no_other():
    listed = {catalogue.parse_line(line)[0]: line for line in catalogue.read_lines()}
    unlisted = [name for name, kernel in signatures.list_kernels().items() if kernel not in listed]
    assert unlisted == [], "Run tests/signatures.py"
    for kernel, signature in map(catalogue.parse_line, catalogue.read_lines()):
        assert len(signature) == kernel.py_func.__code__.co_argcount, listed[kernel]


def test_the_fallback_decoders_give_the_same_bytes_meanwhile(photos, monkeypatch):
    steps = [T.RandomResizedCrop(23), T.RandomHorizontalFlip(), T.ToTensor()]
    loaders = [fl.Loader(fl.image_folder(photos).map(steps), 3, shuffle=True, seed=0) for _ in range(2)]
    ours = joined(loaders[0])
    monkeypatch.setattr(background, "is_compiling", lambda _: True)
    assert_same(joined(loaders[1]), ours)
    assert ["stock decoder" in loader.stats()["counts"] for loader in loaders] == [False, True]


def test_a_short_script_says_once_that_it_compiles_and_leaves_no_process(photos, without_decoders):
    done = run_python(PHOTOS, photos, env=without_decoders)
    assert done.stderr.count("\n") == 1
    assert f"compiling kernels. They are kept in {without_decoders['NUMBA_CACHE_DIR']}" in done.stderr
    assert (compilers := [*map(int, done.stdout.split())])
    assert not any(map(psutil.pid_exists, compilers))


def test_a_killed_script_leaves_no_process(photos, without_decoders):
    command = [sys.executable, "-c", textwrap.dedent(f"{PHOTOS}    sys.stdin.read()"), photos]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | without_decoders, **pipes) as script:
        compilers = [psutil.Process(int(pid)) for pid in script.stdout.readline().split()]
        script.kill()
    assert compilers
    while any(map(is_alive, compilers)):
        time.sleep(0.05)
    kept = os.listdir(f"{without_decoders['NUMBA_CACHE_DIR']}/feedline")
    assert not [name for name in kept if name.startswith("jpeg.decode") and name.endswith(".kernel")]


def test_the_decoders_make_way_for_kernels_that_are_waited_for(without_decoders):
    script = """
        import psutil
        from feedline.kernels.compiling import background
        assert background.is_compiling("jpeg.")
        decoders = psutil.Process().children()
        background.schedule_compile("png.decode.plan")
        background.start_scheduled()
        background.wait()
        print(any(process.is_running() for process in decoders), background.is_compiling("jpeg."))
    """
    assert run_python(script, env=without_decoders).stdout.split() == ["False", "True"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_ranks_share_one_compilation_and_one_notice(tmp_path):
    script = f"""
        from feedline.kernels.compiling import catalogue
        kernel, signature = catalogue.parse_line({SMALL_KERNEL!r})
        print(flush=True)
        input()
        kernel.compile(signature)
        print(sum(kernel.stats.cache_misses.values()))
    """
    command, settings = [sys.executable, "-c", textwrap.dedent(script)], {"NUMBA_CACHE_DIR": str(tmp_path)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    ranks = [subprocess.Popen(command, env=os.environ | settings, text=True, **pipes) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    misses, notices = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert sorted(map(int, misses)) == [0, 0, 1]
    assert "".join(notices).count("compiling kernels") == 1


def test_what_is_compiled_ahead_for_a_level_is_not_compiled_again(tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
        patch.setattr(background, "distribute_lines", lambda *_: [[SMALL_KERNEL]])
        compile_all("generic")
    script = f"""
        from feedline.kernels.compiling import catalogue
        kernel, signature = catalogue.parse_line({SMALL_KERNEL!r})
        kernel.compile(signature)
        print(sum(kernel.stats.cache_hits.values()))
    """
    done = run_python(script, env=settings)
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_compiling_adds_this_processor_to_a_level_and_mends_what_is_damaged(tmp_path):
    script = f"""
        from feedline.kernels.compiling import background, catalogue
        from feedline.kernels.compiling.numba_internals import get_cache
        from feedline.tools.compile import compile_all
        background.distribute_lines = lambda *_: [[{SMALL_KERNEL!r}]]
        kernel, signature = catalogue.parse_line({SMALL_KERNEL!r})
        own = get_cache(kernel).get_path(signature)
        compile_all("generic")
        assert not own.exists()
        compile_all(None)
        own.write_bytes(own.read_bytes()[:100])
        compile_all(None)
        print(own.stat().st_size)
    """
    assert int(run_python(script, env={"NUMBA_CACHE_DIR": str(tmp_path)}).stdout) > 100


def test_an_unknown_level_is_refused():
    with pytest.raises(ValueError, match="--cpu 'avx2' is no level"):
        compile_all("avx2")


@pytest.mark.parametrize("minor", [60, 99])
def test_an_untried_numba_is_refused_with_the_range_that_the_package_requires(minor):
    script = f"""
        import numba
        numba.version_info = numba.version_info._replace(short=(0, {minor}))
        from feedline import kernels
        try:
            kernels.rows
        except ImportError as error:
            print(error)
    """
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (line for line in dependencies if line.startswith("numba"))
    assert f"pip install '{requirement}'" in run_python(script).stdout
