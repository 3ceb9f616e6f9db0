import functools
import pydoc
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import MEAN, STD, assert_same, joined, noise, reference

import feedline as fl
from feedline import transforms as T

IMAGES = noise(13, 9, 11, 3)


def loader(steps, rows=IMAGES, batch_size=4, **options):
    return fl.Loader(
        fl.from_arrays({"image": rows}).map(steps), batch_size, **{"seed": 1, "workers": 0} | options
    )


def epoch(*arguments, **options):
    return joined(loader(*arguments, **options))["image"]


class Add:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, x):
        return x + self.amount


@pytest.mark.parametrize(
    "step",
    [lambda x: x + 2, T.Lambda(lambda x: x + 2), Add(2), Add(2).__call__, functools.partial(np.add, 2)],
)
def test_any_callable_runs_per_sample(step):
    assert_same(epoch(step), IMAGES + 2)
    assert_same(T.Compose([step])(IMAGES[0]), IMAGES[0] + 2)


def test_lambda_takes_only_callables():
    with pytest.raises(TypeError, match="must be a function"):
        T.Lambda(3)


def draw(x, rng):
    return rng.random()


def test_rng_is_keyed_by_seed_epoch_position_and_step():
    run = loader(draw)
    first, second = joined(run)["image"], joined(run)["image"]
    assert_same(epoch(draw, batch_size=5, workers=2), first)
    assert len({*first, *second, *epoch(draw, seed=2), *epoch([draw, draw])}) == 4 * len(IMAGES)
    assert T.Lambda(draw)(0, seed=1) == T.Lambda(draw)(0, seed=1) != T.Lambda(draw)(0)


def test_epoch_and_index_are_filled():
    run = loader(lambda x, *, index, epoch: np.array([x, index, epoch]), np.arange(9), shuffle=True)
    run.set_epoch(3)
    rows = joined(run)["image"]
    assert_same(rows[:, 1], rows[:, 0])
    assert set(rows[:, 2]) == {3}


def test_index_counts_the_rows_of_the_dataset_that_was_mapped():
    dataset = fl.from_arrays({"x": np.arange(9)}).select([5, 6, 7]).map(lambda x, index: x * 10 + index)
    assert dataset.select([2, 0]).concat(dataset).arrays()["x"].tolist() == [72, 50, 50, 61, 72]
    assert dataset[1]["x"] == 61


def test_a_parameter_that_an_input_or_the_user_fills_is_left_alone():
    assert epoch(lambda index: index + 1, np.array([5, 7])).tolist() == [6, 8]
    assert epoch(functools.partial(lambda x, epoch: epoch, epoch=9), np.array([5])).tolist() == [9]
    assert not T.Lambda(fl.not_random(lambda epoch: epoch + 1)).random


def test_not_random():
    def function(x):
        return x

    instance = Add(1)
    assert T.Lambda(function).random
    assert fl.not_random(function) is function
    assert fl.not_random(instance) is instance
    for step in (function, instance, np.flipud, abs, Add(1).__call__, T.Lambda(Add(1)), T.Pad(1)):
        assert not T.Compose([fl.not_random(step)]).random
    assert T.Lambda(np.flipud).random  # which belongs to everyone


@pytest.mark.parametrize("step", [draw, lambda x, epoch: x, T.RandomCrop(2)])
def test_what_is_plainly_random_cannot_be_declared_otherwise(step):
    with pytest.raises(ValueError, match="rng|epoch|is random"):
        fl.not_random(step)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_to_pil_and_back(channels):
    images = noise(5, 3, 7, channels)  # three rows, so that the layout could be mistaken
    assert T.ToPIL()(images[0]).mode == ["L", "LA", "RGB", "RGBA"][channels - 1]
    assert_same(epoch([T.ToPIL(), ImageOps.mirror], images), images[:, :, ::-1])
    assert_same(epoch([T.PILToTensor(), T.ToPIL(), T.Pad(0)], images), images)


def test_a_pil_image_reaches_a_function_across_maps_and_containers():
    steps = [T.ToPIL(), T.RandomApply([ImageOps.flip], 1), T.RandomOrder([ImageOps.mirror, ImageOps.invert])]
    dataset = functools.reduce(fl.Dataset.map, steps, fl.from_arrays({"image": IMAGES}))
    assert_same(joined(fl.Loader(dataset, 4))["image"], 255 - IMAGES[:, ::-1, ::-1])
    assert_same(T.Compose(steps)(IMAGES[0]), 255 - IMAGES[0, ::-1, ::-1])


def test_a_palette_image_comes_back_as_colours():
    expected = np.stack([Image.fromarray(image).quantize(4).convert("RGB") for image in IMAGES])
    assert_same(epoch([T.ToPIL(), lambda image: image.quantize(4)]), expected)


def test_to_pil_names_the_remedy_for_floats():
    with pytest.raises(fl.DataError, match="ConvertImageDtype"):
        loader([T.ToTensor(), T.ToPIL()])


@pytest.mark.parametrize("module", ["torchvision.transforms", "torchvision.transforms.v2"])
def test_torchvisions_transforms_are_steps(module):
    V, old = reference(module), reference("torchvision.transforms")
    theirs = [
        V.Resize((12, 8)),
        V.RandomApply([V.RandomSolarize(99, p=1)], p=1),
        V.Grayscale(3),
        V.CenterCrop(7),
    ]
    finish = [old.ToTensor(), V.Normalize(MEAN, STD)]
    expected = np.stack([old.Compose(theirs + finish)(Image.fromarray(image)).numpy() for image in IMAGES])
    assert_same(epoch([T.ToPIL(), *theirs, *finish], workers=2), expected)
    assert_same(epoch([T.ToPIL(), V.Compose(theirs + finish), T.Pad(0)]), expected)
    assert_same(T.Compose([T.ToPIL(), *theirs, *finish])(IMAGES[0]), expected[0])
    ours = epoch([T.ToPIL(), *theirs, T.ToTensor(), T.Normalize(MEAN, STD)])
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_torchvisions_random_transforms_run_in_containers():
    V = reference("torchvision.transforms")
    steps = [T.ToPIL(), T.RandomChoice([V.ColorJitter(0.5), V.RandomRotation(30)]), V.RandomResizedCrop(6)]
    assert epoch([*steps, T.ToTensor()]).shape == (13, 3, 6, 6)


def scribble(image):
    image[:] = 0
    return image


@pytest.mark.parametrize(
    "steps",
    [
        scribble,
        [T.Slice(None), scribble],
        T.RandomApply([scribble]),
        [T.Duplicate(), lambda a, b: scribble(a) + b],
        [T.ToPIL(), lambda image: image.paste(0, (0, 0, 5, 5)) or image],
    ],
)
@pytest.mark.parametrize(
    "form", [np.array, lambda images: [image[n % 2 :].copy() for n, image in enumerate(images)]]
)
@pytest.mark.parametrize("cached", [False, True])
def test_editing_in_place_harms_no_source_cache_or_other_column(steps, form, cached):
    source = fl.from_arrays({"image": form(IMAGES)})
    dataset = (source.cache() if cached else source).map(steps, "image", "edited")
    dataset = dataset.map(T.PadEnd([9, 11, 3]), "edited").map(T.Slice(slice(-8, None)))
    for _ in range(3):
        assert_same(joined(fl.Loader(dataset, 4, workers=0))["image"], IMAGES[:, -8:])


def test_inputs_that_are_one_array_can_be_edited_apart():
    assert_same(epoch([T.Duplicate(), lambda a, b: scribble(a) + b]), IMAGES)
    assert_same(epoch([lambda x: (x, x), lambda a, b: scribble(a) + b]), IMAGES)


def test_a_direct_call_leaves_its_input_alone():
    array, image = IMAGES[0].copy(), Image.fromarray(IMAGES[0])
    T.Lambda(scribble)(array)
    T.Lambda(lambda given: given.paste(0, (0, 0, 5, 5)) or given)(image)
    assert_same([array, np.asarray(image)], [IMAGES[0]] * 2)


def test_a_function_may_return_the_same_array_each_time():
    scratch = np.zeros(2)
    assert epoch(lambda x: np.add(x, 0, out=scratch), np.arange(3)).tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_and_traceback_and_gains_the_step_and_sample(workers):
    def fussy(x):
        return {n: n for n in range(9) if n != 6}[int(x)]

    with pytest.raises(KeyError) as caught:
        epoch([abs, T.RandomApply([fussy], 1)], np.arange(9), workers=workers, shuffle=True)
    assert "fussy" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert "fussy on 'image', on sample 6" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None"),
        ((1, 2), "2 values"),
        ({"a": 1}, "not an array"),
        (0.5, "float64"),
        ([1, 2], "2"),
    ],
)
def test_a_result_unlike_the_first_rows_names_its_sample(result, message):
    with pytest.raises(fl.DataError, match=f"sample 6.*{message}"):
        epoch(lambda x: result if x == 6 else x, np.arange(9))


def test_a_result_that_is_no_array_is_refused_at_map():
    with pytest.raises(fl.DataError, match="<lambda>.*sample 0.*not an array"):
        loader(lambda image: object())


def test_the_layout_of_a_result_is_guessed_from_its_shape():
    assert_same(epoch([lambda image: image.transpose(2, 0, 1), T.CenterCrop(5)]).shape, (13, 3, 5, 5))


class Brighten(T.Transform):
    most: float
    by_channel: Sequence[float] = (1.0, 1.0, 1.0)

    def spec(self, spec):
        return fl.Spec(np.float64, spec.shape, spec.layout)

    def draw(self, draws, spec):
        return draws.uniform(0, self.most)

    def apply(self, batch, drawn, spec):
        return batch + drawn[:, None, None, None] * self.by_channel


def test_a_batch_transform_is_a_checked_and_reproducible_value():
    assert Brighten(2, [1, 0, 1]) == Brighten(most=2.0, by_channel=(1, 0, 1))
    with pytest.raises(TypeError, match="most"):
        Brighten("2")
    assert Brighten(2).random
    assert_same(epoch(Brighten(2), batch_size=13), epoch(Brighten(2), batch_size=1))
    assert len(np.unique((epoch(Brighten(2)) - IMAGES).round(9))) == len(IMAGES)


def test_a_batch_transform_may_edit_its_batch_but_is_held_to_its_spec():
    class Zero(T.Transform):
        def apply(self, batch, drawn, spec):
            return scribble(batch)

    class Halve(T.Transform):
        def apply(self, batch, drawn, spec):
            return batch / 2

    image = IMAGES[0].copy()
    assert not Zero()(image).any()
    assert_same(image, IMAGES[0])
    with pytest.raises(fl.DataError, match="Halve.*float64.*Define spec"):
        epoch(Halve())


def test_a_transform_can_take_several_columns():
    class MirrorBoth(T.Transform):
        several_inputs = True

        def draw(self, draws, spec):
            assert isinstance(draws, fl.Draws)
            return draws.chance(0.5)

        def apply(self, batch, drawn, spec):
            for column in batch:
                column[drawn] = column[drawn, :, ::-1]
            return batch

    images = noise(20, 5, 7, 3)
    rows = (
        fl.from_arrays({"image": images, "red": images[..., 0]}).map(MirrorBoth(), ["image", "red"]).arrays()
    )
    assert_same(rows["red"], rows["image"][..., 0])
    assert (rows["image"] != images).any()


def test_an_init_in_torchs_habit_is_shown_the_right_form():
    class Shift(T.Transform):
        def __init__(self, by, wrap=False):
            super().__init__()
            self.by = by

        def apply(self, batch, drawn, spec):
            return batch

    with pytest.raises(
        TypeError, match=r"class Shift\(T.Transform\):\n    by: int\n    wrap: bool = False\n"
    ):
        Shift(3)


def test_help_shows_a_short_signature():
    signature = (
        "(size, padding=None, pad_if_needed=False, fill=0, padding_mode='constant', max_class_share=None)"
    )
    assert f"RandomCrop{signature}" in pydoc.plain(pydoc.render_doc(T.RandomCrop))


def test_mypy_accepts_p_where_there_is_a_probability(tmp_path):
    with_p = [name for name in T.__all__ if "prob" in getattr(getattr(T, name), "__dataclass_fields__", ())]
    calls = [f"T.{name}(p=0.5)" for name in [*with_p, "RandomChoice", "Pad"]]
    (tmp_path / "user.py").write_text("\n".join(["from feedline import transforms as T", *calls]))
    arguments = ["--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}", "--no-site-packages"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MYPYPATH", str(Path(fl.__file__).parents[1]))
        report, _, _ = reference("mypy.api").run([*arguments, str(tmp_path / "user.py")])
    assert re.findall(r'Unexpected keyword argument "p" for "(\w+)"', report) == ["Pad"]


def test_a_users_step_keeps_a_name_that_a_later_built_in_has():
    @T.register
    class Letterbox(T.Transform):
        def apply(self, batch, drawn, spec):
            return batch

    for step in Letterbox(), T.Letterbox(8):
        assert T.from_json(step.to_json()) == step
