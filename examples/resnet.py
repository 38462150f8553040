"""Classify images with ResNet-18, compiled as one function."""

import argparse
import json
from pathlib import Path

import numpy as np

from llgrad import Tensor, jit, nn

SIDE, CROP_SHARE = 224, 0.95  # the network sees this many pixels, from this much of the image
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
NAMES_SOURCE = "microsoft/resnet-50"  # its config.json names ImageNet's classes
IMAGENET_CLASSES = 1000


class Block:
    """Attributes have the names that timm's and torchvision's checkpoints use."""

    def __init__(self, inputs, outputs, stride):
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm(outputs), nn.BatchNorm(outputs)
        self.downsample = []
        if stride > 1:
            shrink = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = [shrink, nn.BatchNorm(outputs)]

    def __call__(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + x.sequential(self.downsample)).relu()


class ResNet18:
    def __init__(self, classes=IMAGENET_CLASSES, width=64):
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm(width)
        self.layer1 = [Block(width, width, 1), Block(width, width, 1)]
        self.layer2, self.layer3, self.layer4 = (
            [Block(n, 2 * n, 2), Block(2 * n, 2 * n, 1)] for n in (width, 2 * width, 4 * width)
        )
        self.fc = nn.Linear(8 * width, classes)

    @jit
    def __call__(self, images):
        """From (batch, 3, height, width) to logits."""
        x = self.bn1(self.conv1(images)).relu().max_pool2d(3, stride=2, padding=1)
        x = x.sequential([*self.layer1, *self.layer2, *self.layer3, *self.layer4])
        return self.fc(x.mean((2, 3)))


def from_weights(weights):
    """The model for a checkpoint's tensors, on their device."""
    classes, features = weights["fc.weight"].shape
    model = ResNet18(classes, features // 8)
    state = nn.state.get_state_dict(model)
    if extra := sorted(set(weights) - set(state)):
        raise ValueError(f"the checkpoint is not a ResNet-18: it has {extra[0]}")
    for tensor in state.values():
        tensor.to_(weights["fc.weight"].device)
    # Older checkpoints lack these counts, which only training uses.
    counts = {name: x for name, x in state.items() if name.endswith("num_batches_tracked")}
    nn.state.load_state_dict(model, counts | weights)
    return model


def read_image(path):
    """The upright image's central square, normalized, as (3, SIDE, SIDE)."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"can't read {path}: {error}") from None
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    width, height = (int(SIDE / CROP_SHARE) * n // min(image.size) for n in image.size)
    top, left = round((height - SIDE) / 2), round((width - SIDE) / 2)
    # Only the square is resized: the whole of a long, thin image would fill the memory.
    box = np.array([left, top, left + SIDE, top + SIDE]) * (image.size * 2) / ((width, height) * 2)
    square = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC, tuple(box))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def fetch(source, name):
    """The path of a file in a folder, or in a repository of the Hugging Face Hub."""
    if Path(source).expanduser().is_dir() or str(source).startswith((".", "/", "~")):
        return Path(source).expanduser() / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def class_names(source, count):
    """Numbers for a model in a folder, which should need no network."""
    if Path(source).expanduser().is_dir() or count != IMAGENET_CLASSES:
        return [f"class {number}" for number in range(count)]
    names = json.loads(fetch(NAMES_SOURCE, "config.json").read_bytes())["id2label"]
    return [names[str(number)] for number in range(count)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a Hub name or a folder")
    parser.add_argument("--device", help="CPU or OPENCL")
    parser.add_argument("--top", type=int, default=5, help="classes to show (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.top < 1:
        parser.error("--top must be at least 1")
    try:
        images = [read_image(path) for path in options.images]
        weights = nn.state.safe_load(fetch(options.model, "model.safetensors"), options.device)
        model = from_weights(weights)
        names = class_names(options.model, len(model.fc.bias))
    except KeyError as error:
        parser.error(f"the checkpoint is not a ResNet-18: {error}")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    for path, image in zip(options.images, images):
        chances = model(Tensor(image[None], device=options.device))[0].softmax().numpy()
        print(path)
        for number in np.argsort(-chances)[: options.top]:
            print(f"{chances[number]:8.1%}  {names[number]}")


if __name__ == "__main__":
    main()
