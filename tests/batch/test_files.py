import numpy as np
import pytest
from support import noise

from feedline.batch import lazy
from feedline.batch.buffers import Buffers
from feedline.batch.lazy import Files
from feedline.core.errors import RowError


@pytest.fixture(autouse=True, params=["this system", "without libc"])
def system(request, monkeypatch):
    if request.param == "without libc":
        monkeypatch.setattr(lazy, "_HAS_LIBC", False)


def write(folder, sizes):
    contents = [noise(size, seed=number).tobytes() for number, size in enumerate(sizes)]
    paths = [folder / f"fleur é {number}" for number in range(len(sizes))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return [str(path) for path in paths], contents


def test_contents_come_in_order(tmp_path):
    paths, contents = write(tmp_path, [5, 0, 70_001, 1, 0])
    assert Files(paths).load(Buffers()) == contents
    assert Files(paths).take(np.array([3, 0, 3])).load(Buffers()) == [contents[3], contents[0], contents[3]]
    assert Files([]).load(Buffers()) == []


def test_groups_are_bounded_and_stay_valid(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "GROUP_BYTES", 300_000)
    paths, contents = write(tmp_path, [100_000] * 6 + [900_000, 10, 10])
    groups = list(Files(paths).read_groups(Buffers(spares=4)))
    assert [(first, len(spans)) for first, spans in groups] == [(0, 3), (3, 3), (6, 1), (7, 2)]
    assert [content for _, spans in groups for content in spans.load(Buffers())] == contents


@pytest.mark.parametrize(
    ("ending", "message"), [(" 9", "gone"), (" folder", "cannot be read"), (" 0\0.jpg", "null")]
)
def test_a_bad_file_names_its_row(tmp_path, ending, message):
    paths, _ = write(tmp_path, [3, 4])
    (tmp_path / "fleur é folder").mkdir()
    with pytest.raises(RowError, match=message) as caught:
        Files([*paths, str(tmp_path / "fleur é") + ending, *paths]).load(Buffers())
    assert caught.value.row == 2
