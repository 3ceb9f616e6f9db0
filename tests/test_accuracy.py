"""A pretrained model sees the same pictures through feedline as through torchvision."""

import numpy as np
from PIL import Image
from support import absent, reference, shared
from support.augmenting import theirs

import feedline as fl
from feedline import transforms as T

MODEL = "timm/resnet18.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pretrained():
    """From Hugging Face's cache, or downloaded into it: 47 MB."""
    try:
        weights = reference("huggingface_hub").hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        absent(f"{MODEL} cannot be downloaded: {error}")
    return reference("timm").create_model("resnet18", checkpoint_path=weights).eval()


def test_resnet18_gives_the_same_top_class():
    torch, paths = reference("torch"), sorted(shared("data/photos").glob("*/*.jpg"))
    recipe = [("Resize", 256), ("CenterCrop", 224), ("ToTensor",), ("Normalize", MEAN, STD)]
    dataset = fl.image_files(paths).map([getattr(T, name)(*arguments) for name, *arguments in recipe])
    transform, model = theirs("Compose", [theirs(*step) for step in recipe]), pretrained()

    ours, expected = [], []
    with torch.inference_mode():
        for batch in fl.Loader(dataset, 10, output="torch"):
            images = torch.stack([transform(Image.open(path)) for path in batch["path"]])
            ours += model(batch["image"]).argmax(dim=1).tolist()
            expected += model(images).argmax(dim=1).tolist()

    same = np.equal(ours, expected)
    print(f"The top class is the same for {same.sum()} of {len(paths)} photos")
    assert same.sum() >= 0.99 * len(paths)
    # Two models that see nothing would agree too. ImageNet's class 985 is "daisy".
    assert (
        np.mean([top == 985 for top, path in zip(ours, paths, strict=True) if path.parent.name == "daisy"])
        > 0.5
    )
