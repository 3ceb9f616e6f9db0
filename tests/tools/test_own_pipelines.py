"""The commands on raw pixels, and with steps from the user's Python."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile


def run(folder, *arguments):
    command = [sys.executable, "-m", "feedline", *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return json.loads(done.stdout) if not done.returncode else done.stderr


@pytest.mark.parametrize(("save", "name"), [(tifffile.imwrite, "0.tif"), (np.save, "0.npy")])
def test_raw_pixels_and_steps_from_a_module(tmp_path, save, name):
    (tmp_path / "scans").mkdir()
    save(tmp_path / "scans" / name, np.full((20, 30), 3000, np.uint16))
    (tmp_path / "train.py").write_text("from feedline import transforms as T\nsteps = [T.RandomCrop(7)]")
    assert run(tmp_path, "stats", "scans", "--mode", "raw")["mean"] == [3000]
    assert "RandomCrop(size=7)" in str(
        run(tmp_path, "run", "scans", "--mode", "raw", "--pipeline", "train:steps")
    )
    assert "cannot find train:other" in run(
        tmp_path, "run", "scans", "--mode", "raw", "--pipeline", "train:other"
    )
