"""`feedline.torch.DataLoader`, against torch's on the same dataset."""

import functools
import inspect
import itertools
import pickle
import random

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import noise, reference
from support.annotated import write_coco
from support.dataloading import (
    EVALUATION,
    TRAINING,
    DataLoader,
    assert_same,
    compare,
    data,
    datasets,
    epochs,
    ignore_workers_warnings,
    in_memory,
    torch,
    tv_tensors,
    v1,
    v2,
    write_photos,
)

import feedline as fl
from feedline import transforms as T

pytestmark = ignore_workers_warnings


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def test_it_is_torchs(root):
    *arguments, fuse = inspect.signature(DataLoader).parameters.values()
    assert (arguments, fuse.name) == ([*inspect.signature(data.DataLoader).parameters.values()], "fuse")
    loader = DataLoader(dataset := datasets.ImageFolder(root, EVALUATION), 4, drop_last=True)
    assert isinstance(loader, data.DataLoader)
    assert (loader.dataset, len(loader), len(iter(loader))) == (dataset, 3, 3)
    assert_same(epochs(pickle.loads(pickle.dumps(loader))), epochs(loader))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_the_order_and_pixels_of_a_folder(root, options):
    says = "threads" if options else "as num_workers is 0"
    compare(datasets.ImageFolder(root, EVALUATION), says, batch_size=4, shuffle=True, **options)


def test_datasets_in_memory():
    steps = v1.Compose([v1.CenterCrop(7), v1.ToTensor(), v1.Normalize([0.5], [0.5])])
    planes = noise(11, 3, 32, 32).transpose(0, 2, 3, 1)
    compare(in_memory(datasets.CIFAR100, planes, steps), "Fused", batch_size=4, atol=1e-5)
    compare(
        in_memory(datasets.KMNIST, torch.from_numpy(noise(11, 28, 28)), steps),
        "Fused",
        batch_size=4,
        atol=1e-5,
    )


def test_subsets_and_joins(root):
    cifar = in_memory(
        datasets.CIFAR10, noise(7, 32, 32, 3), v1.Compose([v1.CenterCrop((21, 17)), v1.ToTensor()])
    )
    part, _ = data.random_split(datasets.ImageFolder(root, EVALUATION), [9, 4])
    compare(data.Subset(part + cifar + part, torch.tensor([24, 0, -1, 9, 9, 15])), "Fused", batch_size=4)


def test_samplers(root):
    dataset = datasets.ImageFolder(root, EVALUATION)
    for sampler in [
        data.WeightedRandomSampler(range(13), 30),
        data.SubsetRandomSampler(np.arange(3, 9)),
        data.DistributedSampler(dataset, 2, 1),
        [5, 5, 1],
    ]:
        compare(dataset, "Fused", batch_size=4, sampler=sampler)
    compare(dataset, "Fused", batch_sampler=[[1, 2, 3], [0]])


def test_draws_come_from_torchs_seed_and_never_repeat(root):
    dataset = datasets.ImageFolder(root, TRAINING)
    first, second = epochs(DataLoader(dataset, 3, sampler=[2] * 6))
    assert len({image.numpy().tobytes() for images, _ in first + second for image in images}) == 12
    for options in (
        {"num_workers": 2},
        {"num_workers": 2, "collate_fn": lambda rows: data.default_collate(rows)},
    ):
        assert_same(epochs(DataLoader(dataset, 3, sampler=[2] * 6, **options)), [first, second], 0)
    assert not torch.equal(next(iter(DataLoader(dataset, 3, sampler=[2] * 6)))[0], first[0][0])
    ranks = [
        DataLoader(data.Subset(dataset, [2, 2]), sampler=data.DistributedSampler([0, 0], 2, rank))
        for rank in (0, 1)
    ]
    assert not torch.equal(*(epochs(each, 1)[0][0][0] for each in ranks))


def test_a_seed_keeps_its_draws():
    ramp = np.arange(256, dtype=np.uint8).reshape(1, 16, 16).repeat(4, 0)
    dataset = in_memory(
        datasets.MNIST, torch.from_numpy(ramp), v1.Compose([v1.RandomCrop(1), v1.PILToTensor()])
    )
    assert [images.flatten().tolist() for ((images, _),) in epochs(DataLoader(dataset, 4))] == [
        [80, 1, 231, 57],
        [19, 30, 86, 34],
    ]


def test_changes_between_epochs_count(root):
    loader = DataLoader(
        dataset := datasets.ImageFolder(root, v1.Compose([v1.Resize((9, 9)), v1.ToTensor()])), 13
    )
    assert next(iter(loader))[0].shape[-1] == 9
    dataset.transform.transforms[0].size = (5, 5)
    dataset.samples[0] = dataset.samples[0][0], 7
    images, labels = next(iter(loader))
    assert (images.shape[-1], labels[0]) == (5, 7)


class Numbered(datasets.ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


class Noisy(v1.ToTensor):
    def __call__(self, image):
        return super().__call__(image) + torch.rand(1) + random.random() * bool(data.get_worker_info())


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


def grey(path):
    return Image.open(path).convert("L")


@pytest.mark.parametrize("workers", [0, 2])
def test_what_cannot_be_proved_is_recorded(root, workers):
    options = {"batch_size": 4, "num_workers": workers}
    compare(Numbered(root, TRAINING), "Numbered overrides __getitem__", 0, shuffle=True, **options)
    compare(datasets.ImageFolder(root, TRAINING, loader=grey), "a loader of your own", 0, **options)
    compare(
        datasets.ImageFolder(root, v1.Compose([v1.Resize((5, 7)), Noisy()])),
        "Noisy: it is your own",
        **options,
    )
    compare(datasets.ImageFolder(root, EVALUATION, target_transform=str), "target_transform", **options)


def test_other_kinds_of_loader(root):
    compare(Counting(), "no batches of indices", batch_size=2)
    compare(datasets.ImageFolder(root, EVALUATION), "no batches of indices", 0, batch_size=None)
    compare(data.TensorDataset(torch.arange(5)), "TensorDataset is not one", batch_size=2, shuffle=True)


def test_a_collate_fn_gets_torchvisions_types(root):
    compare(
        datasets.ImageFolder(root, v2.Compose([v2.ToImage(), v2.CenterCrop(5)])),
        "collate_fn",
        collate_fn=list,
    )
    ((photo, label),) = next(iter(DataLoader(datasets.ImageFolder(root), sampler=[5], collate_fn=list)))
    assert (photo.mode, photo.size, label) == ("RGB", datasets.ImageFolder(root)[5][0].size, 1)


def outcomes(loader):
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield next(batches)[1].tolist()
        except OSError as error:
            yield type(error), "bad.jpg" in "".join([str(error), *getattr(error, "__notes__", [])])
    assert next(batches, None) is None


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 1, "collate_fn": lambda rows: data.default_collate(rows)}],
)
def test_an_epoch_goes_on_after_a_bad_file(root, tmp_path, options):
    dataset = datasets.ImageFolder(root, EVALUATION)
    (bad := tmp_path / "bad.jpg").write_bytes((root / "c/2.jpg").read_bytes()[:-40])
    dataset.samples[3] = str(bad), 0
    order = {"batch_size": 2, "sampler": [*range(13)] * 9}
    theirs = [
        (OSError, True) if type(each) is tuple else each
        for each in outcomes(data.DataLoader(dataset, **order))
    ]
    assert [*outcomes(loader := DataLoader(dataset, **order, **options))] == theirs
    assert theirs.count((OSError, True)) == 9
    assert loader.state_dict()["epoch"] == 1


def test_an_epoch_goes_on_after_an_error_in_users_code(root):
    def collate(rows):
        if rows[0][1] == 1:
            raise OSError
        return data.default_collate(rows)

    dataset = datasets.ImageFolder(root, EVALUATION)
    ours, theirs = (kind(dataset, 2, collate_fn=collate) for kind in (DataLoader, data.DataLoader))
    assert [*outcomes(ours)] == [*outcomes(theirs)]


def test_a_batch_that_fails_when_fused_runs_unfused(root, monkeypatch):
    dataset, opened = datasets.ImageFolder(root, EVALUATION), open
    real, dataset.samples[5] = dataset.samples[5][0], ("remote.jpg", 1)
    monkeypatch.setattr(
        datasets.folder,
        "open",
        lambda path, mode: opened(real if path == "remote.jpg" else path, mode),
        False,
    )
    with pytest.warns(UserWarning, match="ran unfused.*remote.jpg"):
        compare(dataset, "Fused", batch_size=4)


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (datasets.DatasetFolder, "__getitem__", lambda sample: (sample[0], 9)),
        (data.Subset, "__getitems__", lambda samples: samples[::-1]),
        (datasets.folder, "pil_loader", ImageOps.invert),
        (v1.Resize, "forward", ImageOps.invert),
    ],
)
def test_patches_to_a_class_or_module_count(root, monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *given: change(original(*given))))
    compare(data.Subset(datasets.ImageFolder(root, EVALUATION), range(9)), "Recorded", 0, batch_size=4)


def test_a_first_step_sees_the_exif(root):
    compare(datasets.ImageFolder(root, v1.Compose([ImageOps.exif_transpose, EVALUATION])), "Recorded", 0)


def test_torchs_default_dtype(root):
    torch.set_default_dtype(torch.float64)
    try:
        compare(datasets.ImageFolder(root, EVALUATION), "default dtype", batch_size=4)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}])
def test_cifars_labels_keep_their_type(options):
    dataset = in_memory(datasets.CIFAR10, noise(5, 32, 32, 3), v1.ToTensor())
    for dataset.targets in torch.arange(5), np.arange(5, dtype=np.int32):
        compare(dataset, "Fused", batch_size=2, **options)


class Counted(DataLoader):
    """As RT-DETR's."""

    def set_epoch(self, epoch):
        self._epoch, self._dataset = epoch, "mine"


def test_a_subclass_keeps_its_attributes(root):
    (loader := Counted(datasets.ImageFolder(root, EVALUATION), 4)).set_epoch(3)
    assert (len([*loader]), loader._epoch, loader._dataset) == (4, 3, "mine")


def test_two_loaders_in_step_keep_torchs_order(root):
    def labels(kind):
        torch.manual_seed(0)
        loaders = (kind(datasets.ImageFolder(root, EVALUATION), 13, True, num_workers=1) for _ in range(2))
        return [[batch[1].tolist() for batch in both] for both in zip(*loaders, strict=True)]

    assert labels(DataLoader) == labels(data.DataLoader)


def test_a_peek_inside_an_epoch_of_persistent_workers():
    outer = iter(loader := DataLoader(range(9), num_workers=1, persistent_workers=True))
    next(iter(loader))
    assert torch.cat([*outer]).tolist() == [*range(1, 9)]


def test_a_sampler_that_reuses_its_list(root):
    class Reusing:
        def __iter__(self):
            batch = []
            for index in range(13):
                batch[:] = [index]
                yield batch

    compare(datasets.ImageFolder(root, EVALUATION), "collate_fn", batch_sampler=Reusing(), collate_fn=list)


def coco(folder, steps, **options):
    reference("pycocotools")
    dataset = datasets.CocoDetection(*write_coco(folder), transforms=v2.Compose(steps))
    dataset.ids = [each for each in dataset.ids if dataset.coco.imgToAnns[each]]
    return datasets.wrap_dataset_for_transforms_v2(dataset, **options)


def test_coco(tmp_path):
    last = [v2.ConvertBoundingBoxFormat("CXCYWH"), v2.ToDtype(torch.float32, scale=True)]
    steps = [v2.ToImage(), v2.Resize((45, 51)), v2.CenterCrop(30), v2.SanitizeBoundingBoxes(), *last]
    dataset = coco(tmp_path, steps)
    compare(
        dataset,
        "Fused",
        batch_size=3,
        num_workers=2,
        collate_fn=lambda rows: tuple(zip(*rows, strict=True)),
    )
    ((_, target),) = next(iter(DataLoader(dataset, collate_fn=list)))
    assert (target["boxes"].format.value, target["boxes"].canvas_size) == ("CXCYWH", (30, 30))
    dataset.transforms.transforms[3] = v2.SanitizeBoundingBoxes(labels_getter=None)
    compare(dataset, "a labels_getter of your own", 0, collate_fn=list)
    del dataset.transforms.transforms[3]
    compare(dataset, "End it with SanitizeBoundingBoxes", 0, collate_fn=list)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_cocos_masks(tmp_path):
    steps = [v2.ToImage(), v2.RandomHorizontalFlip(1), v2.ToPureTensor()]
    dataset = coco(tmp_path, steps, target_keys=["boxes", "masks"])
    loader = DataLoader(dataset, 8, collate_fn=list)
    assert "Fused" in loader.explain()
    for (_, ours), (_, theirs) in zip(
        next(iter(loader)), map(dataset.__getitem__, range(len(dataset))), strict=True
    ):
        assert_same(ours["boxes"], theirs["boxes"])
        assert (ours["masks"] != theirs["masks"]).sum() < 0.1 * theirs["masks"].sum()


def test_coco_as_the_file_has_it(tmp_path):
    reference("pycocotools")
    compare(datasets.CocoDetection(*write_coco(tmp_path), transform=EVALUATION), "Fused", collate_fn=list)


def test_voc(tmp_path):
    top = tmp_path / "VOCdevkit/VOC2012"
    for folder in (
        "JPEGImages",
        "Annotations",
        "SegmentationClass",
        "ImageSets/Main",
        "ImageSets/Segmentation",
    ):
        (top / folder).mkdir(parents=True)
    for task in "Main", "Segmentation":
        (top / f"ImageSets/{task}/train.txt").write_text("a\n")
    Image.fromarray(noise(30, 41, 3)).save(top / "JPEGImages/a.jpg")
    Image.fromarray(noise(30, 41) % 21).convert("P").save(top / "SegmentationClass/a.png")
    box = "<bndbox><xmin>3</xmin><ymin>4</ymin><xmax>20</xmax><ymax>27</ymax></bndbox>"
    (top / "Annotations/a.xml").write_text(f"<annotation><object><name>dog</name>{box}</object></annotation>")
    padding = v2.Pad([1, 2], fill={tv_tensors.Mask: 255, "others": 3})
    casting = v2.ToDtype(
        {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, True
    )
    for kind, fill in (datasets.VOCSegmentation, padding), (datasets.VOCDetection, v2.Pad(2)):
        steps = v2.Compose([v2.ToImage(), fill, v2.RandomHorizontalFlip(1), casting])
        compare(
            datasets.wrap_dataset_for_transforms_v2(kind(tmp_path, transforms=steps)),
            "Fused",
            collate_fn=list,
        )
    compare(datasets.VOCDetection(tmp_path, transform=EVALUATION), "Fused", collate_fn=list)


def test_our_transforms_in_torchvisions_dataset(root):
    def steps(it):
        return it.Compose([it.ToImage(), it.Resize((21, 17)), it.ToDtype(torch.float32, scale=True)])

    ours = DataLoader(datasets.ImageFolder(root, steps(T)), 4)
    assert "Fused" in ours.explain()
    assert_same(epochs(ours), epochs(data.DataLoader(datasets.ImageFolder(root, steps(v2)), 4)))


@pytest.mark.parametrize(
    ("steps", "says"),
    [
        ([T.CenterCrop(9)], "Fused"),
        ([T.ToImage(), T.ToDtype(torch.float32, scale=True), T.ToPureTensor()], "Fused"),
        ([T.ToImage(), T.RandomApply([lambda image: image.flip(1)], 1)], "include a function"),
    ],
)
def test_our_transforms_give_what_a_direct_call_does(steps, says):
    dataset = in_memory(datasets.CIFAR10, noise(5, 3, 32, 32).transpose(0, 2, 3, 1), T.Compose(steps))
    compare(dataset, says, batch_size=2)


@pytest.mark.parametrize("more", [[], [fl.keeps_geometry(np.copy)]])
def test_our_dataset(tmp_path, more):
    dataset = fl.coco(*write_coco(tmp_path)).map([T.Resize((9, 7)), *more, T.ToTensor()])
    expected = fl.Loader(dataset, 8, output="torch").peek()
    assert_same(next(iter(DataLoader(data.Subset(dataset, range(8)), 8, num_workers=2))), expected)


def test_by_epoch():
    dataset = fl.from_arrays({"image": noise(2, 9, 9, 3)}).map(
        T.ByEpoch({0: T.CenterCrop(3), 1: T.CenterCrop(5)})
    )
    loader = DataLoader(dataset, 2)
    assert [epoch[0]["image"].shape[1] for epoch in epochs(loader)] == [3, 5]
    loader.set_epoch(0)
    assert next(iter(loader))["image"].shape[1] == 3


def regroup(samples):
    return data.default_collate(samples)


ROUTES = [{}, {"num_workers": 2}, {"num_workers": 2, "collate_fn": regroup}]
"""In the loop's process, on threads, and in workers."""


def under_both(script):
    """Run a script with each class, and check that it sees the same."""
    results = []
    for kind in DataLoader, data.DataLoader:
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        results.append((script(kind), torch.rand(1), np.random.rand(), random.random()))
    assert_same(*results)


def outcome_of(function):
    try:
        return function()
    except (IndexError, TypeError, StopIteration) as error:
        return type(error)


@pytest.mark.parametrize("options", [*ROUTES, {"num_workers": 1, "collate_fn": len}])
def test_indices_of_any_form(root, options):
    def script(kind):
        order = [
            [0, 1],
            [2, 99],
            [-1],
            [],
            {3, 4},
            [1.5],
            [[2]],
            np.array([5], np.uint8),
            torch.tensor([[6], [7]]),
        ]
        batches = iter(kind(datasets.ImageFolder(root, EVALUATION), batch_sampler=order, **options))
        return [outcome_of(batches.__next__) for _ in range(len(order) + 1)]

    under_both(script)


@pytest.mark.parametrize(
    "options", [*ROUTES, {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True}]
)
def test_the_sampler_is_read_when_torch_would_read_it(root, options):
    def script(kind):
        events = []

        class Watched:
            def __iter__(self):
                events.append(("iter", torch.rand(1)))
                return (events.append("next") or np.random.choice(13, 2).tolist() for _ in range(12))

            def __len__(self):
                events.append("len")
                return 12

        loader = kind(datasets.ImageFolder(root, EVALUATION), batch_sampler=Watched(), **options)
        for stop in 3, None:
            for _, labels in itertools.islice(loader, stop):
                events.append((labels, np.random.rand()))
        return events

    under_both(script)


@pytest.mark.parametrize("replacement", [False, True])
def test_a_generator_is_left_as_torch_would_leave_it(replacement):
    def script(kind):
        generator, dataset = (
            torch.Generator().manual_seed(1),
            in_memory(datasets.CIFAR10, noise(400, 4, 4, 3), EVALUATION),
        )
        sampler = data.RandomSampler(dataset, replacement, generator=generator)
        loader = kind(dataset, 3, sampler=sampler, num_workers=1)
        return [[labels for _, labels in itertools.islice(loader, stop)] for stop in (None, 131, 132, 20, 2)]

    under_both(script)


def shrink(dataset):
    dataset.transform.transforms[0].size = 5, 5


CHANGES = [
    shrink,
    lambda dataset: dataset.transform.transforms.insert(0, v1.CenterCrop(9)),
    lambda dataset: dataset.transform.transforms[2].mean.add_(1),
    lambda dataset: setattr(dataset, "transform", EVALUATION),
    lambda dataset: setattr(dataset, "target_transform", lambda label: -label),
    lambda dataset: dataset.samples.reverse(),
    lambda dataset: dataset.samples.__setitem__(9, (dataset.samples[9][0], 7)),
]


def changeable(root):
    steps = [v1.Resize((9, 9)), v1.ToTensor(), v1.Normalize(torch.zeros(3), torch.ones(3))]
    return datasets.ImageFolder(root, v1.Compose(steps))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_change_shows_when_it_would_under_torch(root, options, change):
    def script(kind):
        batches = iter(loader := kind(dataset := changeable(root), 2, **options))
        first = next(batches)
        change(dataset)
        return first, [*batches], [*loader]

    under_both(script)


def test_changes_inside_subsets_and_arrays_show_at_once():
    def script(kind):
        cifar = in_memory(datasets.CIFAR10, noise(9, 4, 4, 3), v1.ToTensor())
        subset, seen = data.Subset(cifar + cifar, [*range(18)]), []
        changes = [
            subset.indices.reverse,
            cifar.targets.reverse,
            lambda: cifar.data.fill(9),
            *[cifar.targets.reverse] * 3,
        ]
        for batch, change in zip(kind(subset, 3), changes, strict=True):
            seen.append(batch)
            change()
        return seen

    under_both(script)


def shrink_in_worker(_):
    dataset = data.get_worker_info().dataset
    assert type(dataset) is datasets.ImageFolder
    shrink(dataset)


def test_a_worker_changes_its_own_dataset(root):
    compare(
        changeable(root),
        "as it has a worker_init_fn",
        batch_size=4,
        num_workers=2,
        worker_init_fn=shrink_in_worker,
    )


@pytest.mark.parametrize("options", ROUTES)
def test_reseeding_repeats_the_draws(root, options):
    loader = DataLoader(datasets.ImageFolder(root, TRAINING), 4, **options)
    assert_same(epochs(loader), epochs(loader), 0)


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_very_numbers(root, workers, has_generator):
    def build(kind, **options):
        generator = torch.Generator().manual_seed(1) if has_generator else None
        return kind(
            datasets.ImageFolder(root, TRAINING), 4, True, num_workers=workers, generator=generator, **options
        )

    ours = build(DataLoader, fuse=None if has_generator else False)
    assert_same(epochs(ours), epochs(build(data.DataLoader)), 0)
    assert build(DataLoader, fuse=True).explain().startswith("Fused")


def test_twins_of_which_one_is_fused_are_warned_of(root):
    photos, masks = (
        DataLoader(datasets.ImageFolder(root, TRAINING, **more), 4) for more in ({}, {"loader": grey})
    )
    torch.manual_seed(11), iter(photos), torch.manual_seed(11)
    with pytest.warns(UserWarning, match="pass fuse=False to both"):
        iter(masks)


@pytest.mark.parametrize(
    ("steps", "says"),
    [
        ([v1.Resize((5, 90), v1.InterpolationMode.BICUBIC), v1.PILToTensor()], "Fused"),
        ([v2.Resize((9, 47)), v2.CenterCrop(7), v2.ToImage()], "Fused"),
        ([v1.CenterCrop(20), v1.ToTensor(), v1.RandomRotation((9, 9))], "otherwise than Pillow"),
        ([v2.CenterCrop(20), v2.ToImage(), v2.ColorJitter(hue=(0.1, 0.1))], "otherwise than Pillow"),
    ],
)
def test_evaluation_gives_torchvisions_pixels(root, steps, says):
    compare(datasets.ImageFolder(root, v1.Compose(steps)), says, 0, batch_size=5)


def test_an_unknown_release_is_not_fused(root, monkeypatch):
    monkeypatch.setattr("torchvision.__version__", "0.99.0+cpu")
    compare(datasets.ImageFolder(root, TRAINING), "not been compared with torchvision 0.99", 0, batch_size=4)


def test_boxes_that_overshoot_and_annotations_that_change(tmp_path):
    def script(kind):
        dataset = coco(tmp_path / kind.__module__, [v2.ToImage()])
        annotations = [dataset.coco.imgToAnns[image][0] for image in dataset.ids]
        annotations[0]["bbox"] = [5, 5, 900, 900]
        loader = kind(dataset, collate_fn=list, num_workers=1)
        first = [*loader]
        annotations[2]["category_id"] = 77
        return first, [*loader], [*loader]

    under_both(script)


def test_by_epoch_follows_a_nested_sampler():
    dataset = fl.from_arrays({"image": noise(2, 9, 9, 3)}).map(
        T.ByEpoch({0: T.CenterCrop(3), 90: T.CenterCrop(5)})
    )
    sampler = data.DistributedSampler(dataset, 1, 0)
    loader = DataLoader(dataset, batch_sampler=data.BatchSampler(sampler, 2, False))
    for epoch, side in (95, 5), (0, 3):
        sampler.set_epoch(epoch)
        assert next(iter(loader))["image"].shape[1] == side
    loader.set_epoch(7)
    assert sampler.epoch == 7


@pytest.mark.parametrize("collate", [None, list])
def test_a_batch_that_is_cut_up_among_threads_is_the_same(root, monkeypatch, collate):
    monkeypatch.setattr("feedline.interop.dataloader.engine._MIN_PIECE_SECONDS", 1e-9)
    monkeypatch.setattr("feedline.interop.dataloader.iterators.count_usable_cpus", lambda: 3)
    dataset = datasets.ImageFolder(root, TRAINING)
    assert_same(
        *(epochs(DataLoader(dataset, 5, num_workers=count, collate_fn=collate)) for count in (0, 1)), 0
    )


@pytest.mark.parametrize("options", ROUTES)
def test_batches_are_pinned(root, monkeypatch, options):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", int)
    monkeypatch.setattr(torch.accelerator, "set_device_index", int)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 100)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    compare(datasets.ImageFolder(root, EVALUATION), "Fused", batch_size=4, pin_memory=True, **options)
    assert next(iter(DataLoader(range(3), 3, pin_memory=True, **options))).tolist() == [100, 101, 102]


def test_torchs_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        assert len(list(DataLoader(range(6), 2))) == 3
    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events) == 4
