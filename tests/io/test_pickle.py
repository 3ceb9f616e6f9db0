import codecs
import os
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from support import assert_same, noise, shared

from feedline.core.errors import DataError
from feedline.io.pickle import loads

PROTOCOLS = [2, 3, 4, 5]


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def plain():
    shared_list = [1, 2]
    return {
        "numbers": [0, 255, 256, 70_000, -1, -(2**40), 2**70, 0.5, True, None],
        b"text": ("", "é猫", b"", b"\x00\xff", (), (1,), (1, 2, 3, 4)),
        "twice": [shared_list, shared_list],
        "many": [str(number) for number in range(1500)] * 2,
        7: {},
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_values(protocol):
    assert loads(pickle.dumps(plain(), protocol)) == plain()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_arrays(protocol):
    pixels, frozen = noise(53, 3072), noise(3, 5)
    frozen.flags.writeable = False
    arrays = [pixels, pixels, np.asfortranarray(pixels), pixels[::2, ::3], pixels[:0], frozen]
    arrays += [noise(3, 5, 7).transpose(1, 2, 0), np.array(["ab", "c"]), np.array([b"ab"])]
    arrays += [np.arange(5).astype(dtype) for dtype in ("<i8", ">i4", "f4", "?")]
    assert_same(loads(pickle.dumps(arrays, protocol)), arrays)
    assert loads(pickle.dumps([np.int64(3), np.uint8(200)], protocol)) == [3, 200]


def test_numpy_1_names():
    pixels = noise(3, 7)
    old = pickle.dumps([pixels, np.int64(4)], 3).replace(b"numpy._core", b"numpy.core")
    assert_same(loads(old), [pixels, 4])
    new = pickle.dumps(pixels, 5)
    old = new.replace(b"\x13numpy._core.numeric", b"\x12numpy.core.numeric")
    assert old != new
    assert_same(loads(old), pixels)


@pytest.mark.filterwarnings("ignore")  # the reference warns
def test_python_2_file_equals_the_standard_library():
    content = shared("data/cifar-10-batches-py/data_batch_1").read_bytes()
    assert_same(loads(content), pickle.loads(content, encoding="bytes"))


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_are_not_copied(protocol):
    content = pickle.dumps(noise(9, 3072), protocol)
    assert np.shares_memory(loads(content), np.frombuffer(content, np.uint8))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nothing_is_run(protocol, tmp_path):
    target = str(tmp_path / "made")
    for call in (Call(os.mkdir, (target,)), Call(np.savetxt, (target, [1])), Call(np.load, (target,))):
        with pytest.raises(DataError, match="(mkdir|savetxt|load)', which is not allowed"):
            loads(pickle.dumps(call, protocol))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("dtype", [object, [("field", object)]])
def test_object_arrays_are_refused(dtype):
    with pytest.raises(DataError, match="array of .* not allowed"):
        loads(pickle.dumps(np.zeros(2, dtype)))


def doubling(levels):
    """Instructions for a tuple that is tiny in memory and has 2**levels leaves."""
    return b")" + b"q\x00h\x00\x86" * levels


RECONSTRUCT, EMPTY, _ = np.zeros(1).__reduce__()
TEXT = "x" * 500_000
GREEDY = {
    "length of bytes": b"\x80\x04\x8e" + struct.pack("<Q", 2**33) + b".",
    "length of bytearray": b"\x80\x05\x96" + struct.pack("<Q", 2**33) + b".",
    "length of text": b"\x80\x02X\xff\xff\xff\x7f.",
    "memo index": b"\x80\x02Nr\xff\xff\xff\x7fj\xfe\xff\xff\x7f.",
    "bytearray": pickle.dumps(Call(bytearray, (2**32,))),
    "bytes": pickle.dumps(Call(bytes, (2**32,)), 2),
    "ndarray": pickle.dumps(Call(np.ndarray, ((2**32,),))),
    "shape": pickle.dumps(Call(RECONSTRUCT, EMPTY, (1, (2**32,), np.dtype("u1"), False, b"x"))),
    "item size": pickle.dumps(Call(np.dtype, ("S2000000000",))),
    "codec": pickle.dumps(Call(codecs.encode, ("x", "hex"))),
    "repeated encoding": pickle.dumps([Call(codecs.encode, (TEXT, "latin1")) for _ in range(500)]),
    "hash of shared tuples": b"\x80\x02}" + doubling(100) + b"Ns.",
    "shared tuples as a name": b"\x80\x04" + doubling(100) + b"h\x00\x93.",
    "empty dicts": b"\x80\x02" + b"}" * 2_000_000 + b".",
}


@pytest.mark.parametrize("name", GREEDY)
def test_a_small_file_allocates_little(name):
    tracemalloc.start()
    try:
        with pytest.raises(DataError):
            loads(GREEDY[name])
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_cut_anywhere_is_named(protocol):
    content = pickle.dumps({"data": noise(2, 3), b"labels": [np.int64(1), 2.5]}, protocol)
    for end in range(2, len(content) - 1):
        with pytest.raises(DataError, match="truncated"):
            loads(content[:end].rstrip(b"."))
