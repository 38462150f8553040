"""ResNet-18 agrees with PyTorch, and with transformers on the published weights."""

import re

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from bench.models import seeded
from bench.models import torch as peer
from examples import resnet
from llgrad import Tensor, nn

PUBLISHED = "timm/resnet18.a1_in1k"


def test_a_narrow_network_matches_pytorch(device):
    images = seeded.noise("images", (2, 3, 45, 64), 1)
    weights = {name: Tensor(x, device=device) for name, x in seeded.resnet18(8, 10)}
    found = resnet.from_weights(weights)(Tensor(images, device=device))
    expected = peer.ResNet18(peer.load(seeded.resnet18(8, 10)))(torch.from_numpy(images))
    assert found.device == device
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-4)


def test_the_command_line(tmp_path, photo, capsys):
    weights = dict(seeded.resnet18(8, 10))
    save_file(weights, tmp_path / "model.safetensors")
    resnet.main([str(photo), "--model", str(tmp_path), "--top", "1"])
    image = torch.from_numpy(resnet.read_image(photo)[None])
    best = peer.ResNet18(peer.load(seeded.resnet18(8, 10)))(image).argmax()
    assert capsys.readouterr().out.endswith(f"  class {best}\n")

    deeper = weights | {"layer1.2.conv1.weight": weights["conv1.weight"].copy()}
    save_file(deeper, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit):
        resnet.main([str(photo), "--model", str(tmp_path)])
    assert "not a ResNet-18: it has layer1.2" in capsys.readouterr().err


def test_an_image_is_turned_upright_and_cropped_to_its_center(tmp_path):
    from PIL import ExifTags, Image

    pixels = np.zeros((235, 700), np.uint8)
    pixels[:, 350:] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    Image.fromarray(pixels).save(tmp_path / "gray.png", exif=exif)
    image = resnet.read_image(tmp_path / "gray.png").T * resnet.DEVIATION + resnet.MEAN
    np.testing.assert_allclose(image[:, :112], 0, atol=1e-6)
    np.testing.assert_allclose(image[:, 112:], 1, atol=1e-6)


def test_the_square_is_that_of_the_whole_resized_image(photo):
    from PIL import Image

    with Image.open(photo) as file:
        expected = np.asarray(file.resize((313, 235), Image.Resampling.BICUBIC))[6:230, 44:268]
    found = resnet.read_image(photo).transpose(1, 2, 0) * resnet.DEVIATION + resnet.MEAN
    np.testing.assert_allclose(255 * found, expected, atol=1.01)


@pytest.mark.parametrize("name", ["gray.png", "gray.pgm"])
def test_a_thin_image_of_16_bits(tmp_path, name):
    from PIL import Image

    Image.fromarray(np.full((1, 2000), 51 * 257, np.uint16)).save(tmp_path / name)
    image = resnet.read_image(tmp_path / name).T * resnet.DEVIATION + resnet.MEAN
    np.testing.assert_allclose(image, np.full((224, 224, 3), 0.2), atol=1e-6)


def in_transformers(weights):
    """The same checkpoint, in an implementation that shares nothing with the example."""
    from transformers import ResNetConfig, ResNetForImageClassification

    widths = [64, 128, 256, 512]
    config = ResNetConfig(hidden_sizes=widths, depths=[2] * 4, layer_type="basic", num_labels=1000)
    renames = {
        r"layer(\d)\.(\d)": lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers.{m[2]}",
        r"^(conv|bn)1": r"resnet.embedder.embedder.\1",
        r"(conv|bn)(\d)": lambda m: f"layer.{int(m[2]) - 1}.{m[1]}",
        "downsample.0": "shortcut.conv",
        "downsample.1": "shortcut.bn",
        "conv": "convolution",
        "bn": "normalization",
        "fc": "classifier.1",
    }
    state = {name: torch.from_numpy(x.numpy()) for name, x in weights.items()}
    for old, new in renames.items():
        state = {re.sub(old, new, name): x for name, x in state.items()}
    model = ResNetForImageClassification(config).eval()
    model.load_state_dict(state)
    return model


@pytest.mark.stress
def test_the_published_model_matches_transformers(device, photo):
    weights = nn.state.safe_load(resnet.fetch(PUBLISHED, "model.safetensors"), device)
    image = resnet.read_image(photo)[None]
    with torch.no_grad():
        expected = in_transformers(weights)(torch.from_numpy(image)).logits
    found = resnet.from_weights(weights)(Tensor(image, device=device))
    np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=1e-3)
