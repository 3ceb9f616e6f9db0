"""Programs keep working: a seed keeps its draws, and every public name its arguments."""

import pins
import pytest

OUTPUTS, DRAWS = pins.random_outputs(), pins.pinned(pins.DRAWS)
RECORD = "is not pinned. Run: python tests/pins.py"


@pytest.mark.parametrize("name", sorted(OUTPUTS.keys() | DRAWS.keys()))
def test_a_seed_keeps_its_draws(name):
    assert name in DRAWS, f"{name} {RECORD}"
    assert name in OUTPUTS, "a pinned case has left the catalogue"
    exact, total = pins.digest(OUTPUTS[name]())
    assert [exact, pytest.approx(total, abs=2e-3)] == DRAWS[name]


def test_the_public_surface_is_the_listed_one():
    listed, found = pins.pinned(pins.SURFACE), pins.surface()
    broken = [
        name for name in listed if name not in found or not pins.keeps_working(listed[name], found[name])
    ]
    assert broken == []
    assert found == listed, f"Something new {RECORD}"


@pytest.mark.parametrize(
    ("new", "works"),
    [
        (["size", "fill=0", "mode=None", ".seed=0", ".rank=None"], True),
        (["size", "fill=0", "seed=0"], True),
        (["size=8", "fill=0", ".seed=0"], True),
        (["size", "mode=None", "fill=0", ".seed=0"], False),
        (["size", "fill=1", ".seed=0"], False),
        (["size", "fill=0"], False),
        (["size", ".fill=0", ".seed=0"], False),
        (["size", "fill=0", ".seed=0", ".rank"], False),
    ],
)
def test_which_changes_of_a_signature_are_breaks(new, works):
    assert pins.keeps_working(["size", "fill=0", ".seed=0"], new) == works
