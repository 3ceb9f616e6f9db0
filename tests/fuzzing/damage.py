"""Ways to spoil bytes, folders and trees. A folder is a dict of its files' names and contents."""

import copy
from pathlib import Path

_EDGES = [0, 1, 2, 7, 8, 255, 256, 2**15, 2**16 - 1, 2**20, 2**30, 2**31 - 1, 2**31, 2**32 - 1, 2**62, -1, -8]
_ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 1.5, 2**31, 2**40, 2**63, 10**30, 1e308, float("nan"), float("inf")),
    *("", "x", "3", "\0", "\ud800", "x" * 5000, "object", "float32", "str"),
    *([], {}, [[]], [None], [1, "a"], [0, 0], [-1, -1], [2**31] * 3, [1] * 70),
]


def to_bytes(content, chance, places=None, keep_length=False):
    """A few edits, at `places` or else mostly near either end, where headers lie."""
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 1, 2, 4, 12])):
        size = len(content) or 1
        near = chance.randrange(min(size, chance.choice([16, 200, 600])))
        at = chance.choice(places or [near, near, size - 1 - near, chance.randrange(size)])
        length, donor = chance.choice([1, 2, 4, 8]), chance.randrange(size)
        match chance.randrange(6 if keep_length else 10):
            case 0 | 1:
                new = bytes(byte ^ 1 << chance.randrange(8) for byte in content[at : at + 1])
            case 2:
                new = chance.randbytes(length)
            case 3 | 4:
                new = (chance.choice(_EDGES) % 256**length).to_bytes(length, chance.choice(["big", "little"]))
            case 5:
                new = content[donor : donor + length]
            case 6:
                new = b""
                del content[at:]
            case 7:
                new = b""
                del content[at : at + chance.choice([length, 300])]
            case _:
                new = b""
                content[at:at] = content[donor : donor + length] * chance.choice([1, 1, 1, 3000])
        content[at : at + len(new)] = new
    return bytes(content)


def to_one_file(files, chance):
    name = chance.choice(sorted(files))
    return files | {name: to_bytes(files[name], chance)}


def to_tree(tree, chance, odd_values=_ODD_VALUES):
    """Dicts and lists, with a value or two replaced or removed. Text is never edited, so no path leads elsewhere."""
    tree = copy.deepcopy(tree)
    places, level = [], [tree]
    while level:
        found = [(n, key) for n in level for key in (n if isinstance(n, dict) else range(len(n)))]
        places += found
        level = [n[key] for n, key in found if isinstance(n[key], dict | list)]
    for _ in range(chance.choice([1, 1, 2])):
        (holder, key), (donor, donated) = chance.choices(places, k=2)
        nearby = [holder[key] + step for step in (-1, 1)] if type(holder[key]) is int else []
        holder[key] = copy.deepcopy(chance.choice(chance.choice([odd_values, [donor[donated], *nearby]])))
    if chance.random() < 0.15:
        del holder[key]
    return tree


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def files_in(folder, pattern="*"):
    return {path.as_posix(): path.read_bytes() for path in sorted(Path(folder).glob(pattern))}
