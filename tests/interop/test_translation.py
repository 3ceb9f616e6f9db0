"""`T.from_torchvision`, against the transforms that it was given."""

import numpy as np
import pytest
from PIL import Image
from support import noise, reference
from support.annotated import write_coco

import feedline as fl
from feedline import transforms as T

torch, torchvision = reference("torch"), reference("torchvision")
v1, v2 = torchvision.transforms, reference("torchvision.transforms.v2")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LEVEL = 1.01 / 255 / min(STD)
PHOTOS = [
    Image.fromarray(noise(height // 5, width // 5, 3, seed=width)).resize((width, height))
    for height, width in [(277, 391), (350, 263)]
]


def through(step, photos=PHOTOS):
    loader = fl.Loader(
        fl.from_arrays({"image": [*map(np.array, photos)]}).map(step),
        8,
        workers=0,
        collate={"image": "list"},
        seed=0,
    )
    return [image for batch in loader for image in batch["image"]], loader.explain()


def python_steps_in(translation):
    return sum(isinstance(step, T.Lambda) for step in translation.transforms)


def assert_alike(transform, call=None, level=LEVEL, python_steps=0):
    translation = T.from_torchvision(transform)
    made, _ = through(translation)
    assert python_steps_in(translation) == python_steps
    for photo, image in zip(PHOTOS, made, strict=True):
        expected = np.asarray((call or transform)(photo))
        assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(image, expected, atol=level)


@pytest.mark.parametrize("library", [v1, v2])
def test_evaluation(library):
    last = [v1.ToTensor()] if library is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    first = [library.Resize(71, max_size=90), library.Pad([1, 2, 3, 4], fill=9), library.CenterCrop((51, 64))]
    assert_alike(library.Compose([*first, *last, library.Normalize(MEAN, STD)]))


def test_steps_on_tensors():
    steps = [v2.ToImage(), v2.Resize((41, 37)), v2.RandomHorizontalFlip(1), v2.Grayscale(3)]
    assert_alike(v2.Compose(steps), level=2)
    assert_alike(torch.nn.Sequential(v2.PILToTensor(), v2.ToDtype(torch.float32), v2.CenterCrop(9)), level=0)


def test_the_padding_of_a_crop_keeps_its_sides():
    for library in v1, v2:
        crop = library.RandomCrop((277 + 6, 391 + 4), padding=[1, 2, 3, 4], fill=7)
        assert (through(T.from_torchvision(crop), PHOTOS[:1])[0][0] == np.array(crop(PHOTOS[0]))).all()


def test_a_models_own_preprocessing():
    assert_alike(torchvision.models.ResNet50_Weights.DEFAULT.transforms())
    assert_alike(torchvision.models.EfficientNet_B0_Weights.DEFAULT.transforms())
    assert_alike(torchvision.models.detection.MaskRCNN_ResNet50_FPN_Weights.DEFAULT.transforms(), level=1e-6)


@pytest.mark.parametrize("library", [v1, v2])
def test_random_steps_keep_their_arguments(library):
    def steps(it):
        return [
            it.RandomResizedCrop((40, 30), (0.2, 0.9), (0.5, 1.5), v1.InterpolationMode.BICUBIC),
            it.RandomApply([it.ColorJitter((0.5, 1.2), hue=(-0.1, 0.2))], p=0.8),
            it.RandomChoice([it.RandomGrayscale(p=0.2), it.RandomSolarize(100, p=0.3)], p=[0.25, 0.75]),
            it.RandomOrder([it.RandomPosterize(3), it.RandomAdjustSharpness(2), it.RandomEqualize()]),
            it.GaussianBlur((3, 5), (0.2, 1.0)),
            it.RandomRotation((-5, 9), expand=True, fill=3),
            it.RandomAffine((0, 4), (0.1, 0.2), (0.9, 1.1), (1, 2)),
            it.RandomPerspective(0.3, p=0.1),
            it.RandAugment(3, 7),
            it.TrivialAugmentWide(),
            it.AugMix(2),
            it.AutoAugment(v1.AutoAugmentPolicy.SVHN),
            it.PILToTensor(),
            it.RandomErasing(0.3, (0.1, 0.2), value=5),
        ]

    *first, to_tensor, erasing = steps(T)  # the change of layout waits
    assert T.from_torchvision(library.Compose(steps(library))).transforms == (*first, erasing, to_tensor)


def test_timm():
    create = reference("timm.data").create_transform
    assert_alike(create(64, interpolation="bicubic", crop_pct=0.9))
    assert_alike(create((3, 50, 64), crop_mode="squash"))
    recipe = create(
        64,
        True,
        auto_augment="rand-m7-n3-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    crop, _, policy, _, _, erasing = T.from_torchvision(recipe).transforms
    assert crop == T.RandomResizedCrop((64, 64), interpolation="bicubic")
    assert policy._config[:6] == (7, 3, 0.5, 0.5, 0, 1)
    assert (policy.interpolation, policy.fill) == ("bicubic", (124, 116, 104))
    assert (erasing.prob, erasing.value, erasing.scale) == (0.25, "random", (0.02, 1 / 3))
    assert python_steps_in(T.from_torchvision(create(64, True, auto_augment="rand-m7-t3a"))) == 1


@pytest.mark.parametrize("name", ["ViT", "ConvNext", "CLIP", "MobileNetV2", "Beit"])
def test_hugging_faces_processors(name):
    options = {"size": {"shortest_edge": 65}} if name == "ConvNext" else {}
    processor = getattr(reference("transformers"), f"{name}ImageProcessor")(**options)
    assert_alike(processor, lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0], 2 * LEVEL)


def test_a_processor_that_does_more_stays_as_it_is():
    processor = reference("transformers").MobileViTImageProcessor()  # which swaps red and blue
    assert_alike(processor, lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0], 0, 1)


class Darker(v1.Resize):
    def forward(self, image):
        return super().forward(image).point(lambda level: level // 2)


def test_unknown_parts_stay_in_their_places():
    steps = [v1.CenterCrop(99), Darker(50), v1.ToTensor(), lambda x: x.flip(0), v1.Normalize(MEAN, STD)]
    state = torch.get_rng_state()
    assert_alike(v1.Compose(steps), python_steps=2)
    assert_alike(v1.Compose([v1.Resize(20), np.array, v1.ToTensor()]), python_steps=1)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "resize",
    [
        v2.Resize(33, antialias=False),
        v2.Resize(33, v1.InterpolationMode.NEAREST),
        v2.Resize(33, v1.InterpolationMode.NEAREST_EXACT),
        v1.Resize(400, v1.InterpolationMode.BICUBIC),
    ],
)
def test_resizing_that_is_not_pillows_stays(resize):
    assert_alike(v2.Compose([v2.PILToTensor(), resize]), level=0, python_steps=1)


@pytest.mark.parametrize("getter", [None, lambda sample: sample[1]["labels"]])
def test_a_labels_getter_leaves_a_recipe_fused(tmp_path, getter):
    def recipe(it, **options):
        return it.Compose([it.CenterCrop(20), it.SanitizeBoundingBoxes(3, **options), it.Resize((9, 7))])

    dataset = fl.coco(*write_coco(tmp_path))
    made, expected = (
        fl.Loader(dataset.map(steps), 8).peek()
        for steps in (T.from_torchvision(recipe(v2, labels_getter=getter)), recipe(T))
    )
    np.testing.assert_equal(made, expected)


def test_what_is_no_transform():
    with pytest.raises(TypeError, match="weights.transforms()"):
        T.from_torchvision(torchvision.models.ResNet50_Weights.DEFAULT)


def test_a_step_on_boxes_called_alone():
    boxes = torchvision.tv_tensors.BoundingBoxes(
        [[1.0, 1, 5, 5], [2, 2, 2, 9]], format="XYXY", canvas_size=(9, 9)
    )
    sample = {"image": torch.zeros(3, 9, 9), "boxes": boxes, "kinds": torch.tensor([7, 8])}
    kept = T.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["kinds"])(sample)
    assert (kept["boxes"].tolist(), kept["kinds"].tolist()) == ([[1, 1, 5, 5]], [7])


def test_a_processors_limit_on_the_longer_side_is_kept():
    processor = reference("transformers").DetrImageProcessor(size={"shortest_edge": 80, "longest_edge": 133})
    assert T.from_torchvision(processor)(np.zeros((30, 90, 3), np.uint8)).shape == (3, 44, 133)


def test_a_processor_that_renumbers_masks_is_not_taken_for_a_resize():
    processor = reference("transformers").SegformerImageProcessor(do_reduce_labels=True)
    rows = fl.from_arrays({"image": np.zeros((1, 9, 7, 3), np.uint8), "mask": np.ones((1, 9, 7), np.uint8)})
    with pytest.raises(fl.DataError, match="SegformerImageProcessor"):
        rows.with_targets(mask=fl.targets.Mask()).map(T.from_torchvision(processor))


def library_class(name, init):
    """A class that a later torchvision might have."""
    members = {"__init__": init, "__module__": "torchvision.transforms.v2._geometry"}
    return type(name, (torch.nn.Module,), members)


def test_a_geometric_step_is_translated_by_its_name_and_arguments():
    def init(self, p=0.5):
        torch.nn.Module.__init__(self)
        self.p = p

    step = library_class("RandomRotate90", init)(0.25)
    assert T.from_torchvision(step).transforms == (T.RandomRotate90(0.25),)


def test_a_step_with_an_argument_that_ours_lacks_stays_in_python():
    def init(self, p=0.5, clockwise=False):
        torch.nn.Module.__init__(self)
        self.p, self.clockwise = p, clockwise

    assert python_steps_in(T.from_torchvision(library_class("RandomRotate90", init)())) == 1
