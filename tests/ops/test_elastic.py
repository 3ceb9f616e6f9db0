"""ElasticTransform against torchvision, and the targets that follow it."""

import numpy as np
import pytest
from support import assert_same, joined, noise, reference
from support.augmenting import assert_alike, gap, many, scene

import feedline as fl
from feedline import transforms as T
from feedline.batch.context import Draws
from feedline.ops import apply_moves


def draw_moves(op, count, height, width):
    return op.draw(Draws(5, np.arange(count)), fl.Spec(np.uint8, (height, width, 3), "HWC"))


@pytest.mark.parametrize("arguments", [(50, 2), ((80, 10), (1, 2.4)), (6, 0)], ids=str)
def test_fields_are_distributed_as_torchvisions(arguments):
    torch, op = reference("torch"), reference("torchvision.transforms.v2").ElasticTransform(*arguments)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        shares = torch.cat([op.make_params([torch.zeros(3, 21, 31)])["displacement"] for _ in range(500)])
    expected = (shares.numpy() * [31 / 2, 21 / 2]).transpose(0, 3, 1, 2)
    ours = apply_moves.make_displacements(*draw_moves(T.ElasticTransform(*arguments), 3000, 21, 31))

    def measure(fields):
        """At the corners, the edges and the middle; how neighbours differ; and the two axes together."""
        middle = fields[:, :, 10, 15]
        parts = fields[:, :, ::10, ::15], middle - fields[:, :, 12, 15], middle - fields[:, :, 10, 17]
        return np.hstack([part.reshape(len(fields), -1) for part in (*parts, middle.prod(axis=1))])

    assert_alike(measure(ours), measure(expected))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_pixels_are_torchvisions_for_the_same_field(dtype, interpolation):
    torch, functional = reference("torch"), reference("torchvision.transforms.v2.functional")
    image, op = scene().astype(dtype), T.ElasticTransform(70, 3, interpolation, fill=(1, 2, 3))
    moves = draw_moves(op, 1, 37, 53)
    (field,), (ours,) = apply_moves.make_displacements(*moves), apply_moves.apply_moves(image[None], moves)
    shares = torch.tensor(field.transpose(1, 2, 0) / [53 / 2, 37 / 2])[None]
    expected = functional.elastic(torch.tensor(image).permute(2, 0, 1), shares, interpolation, [1, 2, 3])
    wrong = gap(ours, expected.permute(1, 2, 0).numpy())
    # Within half a pixel of the edge, theirs fades into the fill.
    y, x = np.mgrid[:37, :53] + field[::-1]
    inside, outside = (x > 0) & (x < 52) & (y > 0) & (y < 36), (x < -1) | (x > 53) | (y < -1) | (y > 37)
    assert min(inside.sum(), outside.sum()) > 20
    assert wrong[inside | outside].max() <= (1 if (dtype, interpolation) == ("uint8", "bilinear") else 1e-2)
    assert wrong[inside].mean() < 0.01


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_no_strength_changes_nothing(interpolation):
    assert_same(T.ElasticTransform(0, interpolation=interpolation)(scene()), scene())


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 7, 3), (2, 3, 1)])
def test_an_image_may_be_smaller_than_the_blur(shape):
    results = many(T.ElasticTransform(2, fill=9), np.full(shape, 200, np.uint8), 99)
    assert set(np.unique(results)) == {9, 200}


def test_it_stands_between_fused_stages(monkeypatch):
    steps = [T.RandomCrop(16), T.ElasticTransform(30, 2), T.RandomHorizontalFlip()]
    dataset = fl.from_arrays({"image": noise(7, 19, 23, 3)}).map(steps)
    expected = joined(fl.Loader(dataset, 1, seed=0, fuse=False, workers=0))
    monkeypatch.setattr(apply_moves, "_MAX_DISPLACED", 3 * 16 * 16)
    loader = fl.Loader(dataset, 7, seed=0, workers=0)
    assert "batched: ElasticTransform" in loader.explain()
    assert_same(joined(loader), expected)


def test_targets_follow_it():
    masks, (y, x) = noise(5, 19, 23) % 200, np.mgrid[:38, :46].astype(np.float32)
    coords = np.stack([np.dstack([x + 0.5, y + 0.5]) / 2] * 5)  # in the image's pixels, at twice its size
    source = fl.from_arrays({"image": masks[..., None], "mask": masks, "large": coords})
    source = source.with_targets(mask=fl.targets.Mask(255), large=fl.targets.Aligned("bilinear", -1))
    batch = fl.Loader(source.map(T.ElasticTransform(30, 3, "nearest", 255)), 5, seed=0).peek()
    assert_same(batch["mask"], batch["image"][..., 0])
    blocks = batch["large"].reshape(5, 19, 2, 23, 2, 2)
    inside, (across, down) = (
        blocks.min(axis=(2, 4, 5)) > 0,
        np.moveaxis(blocks.mean(axis=(2, 4)).astype(int), 3, 0),
    )
    assert (masks[np.arange(5)[:, None, None], down, across] == batch["mask"])[inside].mean() > 0.95
    with pytest.raises(fl.DataError, match="no matrix can undo it"):
        source.with_targets(matrix=fl.targets.Matrix()).map(T.ElasticTransform())
