import io

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise

import feedline as fl
from feedline import transforms as T
from feedline.core.errors import RowError
from feedline.io.encoders import encode_jpegs, encode_pngs


def pixels(content):
    Image.open(io.BytesIO(content)).verify()
    return np.atleast_3d(Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 3), (13, 1, 2), (17, 23, 4), (150, 211, 3)])
def test_pillow_reads_our_pngs_exactly(shape):
    images = np.stack([noise(*shape) >> shift for shift in range(9)])
    images[-1, 0, 0] = 128
    assert_same([pixels(content) for content in encode_pngs(images)], list(images))


def test_smooth_pictures_shrink_and_noise_hardly_grows():
    smooth = np.add.outer(np.arange(64), np.arange(64)).astype(np.uint8)[..., None] + noise(64, 64, 3) // 64
    small, large = map(len, encode_pngs(np.stack([smooth, noise(64, 64, 3)])))
    assert small < 0.5 * smooth.size < large < 1.03 * smooth.size


@pytest.mark.parametrize("channels", [1, 3])
def test_jpegs_are_close(channels):
    image = (np.add.outer(np.arange(21), np.arange(35))[..., None] + [0, 90, 180][:channels]).astype(np.uint8)
    np.testing.assert_allclose(pixels(encode_jpegs(image[None])[0]), image, atol=4)


@pytest.mark.parametrize("encoder", [encode_pngs, encode_jpegs])
@pytest.mark.parametrize("shape", [(4, 4, 5), (0, 4, 3)])
def test_what_no_image_file_can_hold(encoder, shape):
    with pytest.raises(RowError, match="cannot hold"):
        encoder(noise(1, *shape))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(1, 1), (9, 4), (1, 5), (2, 16), (17, 33), (32, 32), (30, 129), (47, 530)])
def test_the_jpeg_step_has_the_pixels_of_pillows_round_trip(size, channels):
    smooth = (noise(*size, channels) // 32 + np.arange(size[1])[:, None]).astype(np.uint8)
    for quality in 1, 17, 50, 90, 100:
        for image in noise(*size, channels), noise(*size, channels) // 128 * 255, smooth:
            Image.fromarray(image if channels == 3 else image[..., 0]).save(
                file := io.BytesIO(), "JPEG", quality=quality
            )
            dataset = fl.from_arrays({"image": image[None]}, layout="HWC").map(T.JPEG(quality))
            assert_same(fl.Loader(dataset, 1).peek()["image"][0], np.atleast_3d(np.asarray(Image.open(file))))
