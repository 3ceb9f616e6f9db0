"""What the tests of `feedline.torch` share. Importing it skips a module where torchvision is absent."""

import numpy as np
import pytest
from PIL import Image
from support import noise, reference

torch, datasets = reference("torch"), reference("torchvision.datasets")
v1, v2 = reference("torchvision.transforms"), reference("torchvision.transforms.v2")
tv_tensors, data = reference("torchvision.tv_tensors"), torch.utils.data
DataLoader = reference("feedline.torch").DataLoader
EVALUATION = v1.Compose([v1.Resize((21, 17)), v1.ToTensor()])
TRAINING = v1.Compose([v1.RandomResizedCrop(9), v1.RandomHorizontalFlip(), v1.ToTensor()])
LEVEL = 1.01 / 255

ignore_workers_warnings = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork", "ignore:os.fork"
)


def write_photos(root):
    for number in range(13):
        (folder := root / "abc"[number % 3]).mkdir(exist_ok=True)
        photo, exif = Image.fromarray(noise(5, 6, 3, seed=number)).resize((41 + number, 37)), Image.Exif()
        exif[274] = 6  # which torchvision ignores
        if number == 0:
            Image.fromarray(noise(30, 40).astype(np.uint16) * 2).save(folder / "deep.png")
        elif number == 1:
            photo.convert("CMYK").save(folder / ".hidden.jpg")
        else:
            photo.save(folder / f"{number}.{'jpg' if number % 4 else 'png'}", exif=exif)
    return root


def in_memory(kind, images, transform):
    """Without the files, whose checksums it would check."""
    dataset = kind.__new__(kind)
    datasets.VisionDataset.__init__(dataset, "", transform=transform)
    dataset.data, dataset.targets = images, [*range(len(images))]
    return dataset


def assert_same(ours, theirs, atol=LEVEL):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(
            ours.as_subclass(torch.Tensor), theirs.as_subclass(torch.Tensor), atol=atol, rtol=0
        )
    elif isinstance(theirs, list | tuple | dict):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_same(ours[key], theirs[key], atol)
    else:
        assert ours == theirs


def epochs(loader, count=2):
    torch.manual_seed(3)
    return [[*loader] for _ in range(count)]


def compare(dataset, says, atol=LEVEL, **options):
    ours = DataLoader(dataset, **options)
    assert says in ours.explain()
    assert_same(epochs(ours), epochs(data.DataLoader(dataset, **options)), atol)
