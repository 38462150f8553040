"""YOLOv3 agrees with OpenCV's reader of Darknet files, and reads them as people save them."""

import numpy as np
import pytest
import torch

from bench.models import seeded
from bench.models import torch as peer
from examples import yolov3
from llgrad import Tensor

SMALL = seeded.yolov3(side=64, classes=2, width=2, depths=(1, 1, 1, 1, 1))
# Pooling as in YOLOv3-tiny, on an input that isn't square.
POOLED = [
    ("net", {"width": 24, "height": 16, "channels": 3}),
    SMALL[1],
    ("maxpool", {"size": 2, "stride": 2}),
    ("maxpool", {"size": 2, "stride": 1}),
    ("maxpool", {"size": 5, "stride": 1}),
    *SMALL[-2:],
]


@pytest.fixture
def files(tmp_path):
    return seeded.write_darknet(SMALL, tmp_path)


def image_for(network):
    return seeded.noise("image", (1, 3, network.height, network.width), 0.28, 0.5)


def rows_of(files, device=None):
    network = yolov3.Darknet(*files, device)
    return network(Tensor(image_for(network), device=device)).numpy()[0]


@pytest.mark.parametrize(
    "sections",
    [SMALL, POOLED, pytest.param(seeded.yolov3(), marks=pytest.mark.stress)],
    ids=["small", "pooled", "whole"],
)
def test_boxes_match_opencv(sections, tmp_path, device):
    import cv2

    # Or else OpenCV gives zeros for low scores.
    sections = [(kind, x | {"thresh": 0} if kind == "yolo" else x) for kind, x in sections]
    files = seeded.write_darknet(sections, tmp_path)
    reference = cv2.dnn.readNetFromDarknet(*map(str, files))
    reference.setInput(image_for(yolov3.Darknet(*files)))
    expected = np.vstack(reference.forward(reference.getUnconnectedOutLayersNames()))
    assert 0.01 < expected[:, 4].std() < 0.4  # the weights neither fade nor saturate
    np.testing.assert_allclose(rows_of(files, device), expected, rtol=1e-3, atol=1e-4)


def test_boxes_match_pytorch(files, device):
    reference = peer.Darknet(SMALL, peer.load(seeded.darknet(SMALL)))
    expected = reference(torch.from_numpy(image_for(yolov3.Darknet(*files))))[0]
    np.testing.assert_allclose(rows_of(files, device), expected, rtol=1e-4, atol=1e-5)


def test_the_generated_network_has_the_published_size():
    sections = seeded.yolov3()
    assert len(sections) == 1 + 107
    assert 20 + sum(array.nbytes for _, array in seeded.darknet(sections)) == 248_007_048


def test_a_cfg_reads_the_same_however_it_is_saved(files):
    cfg, expected = files[0], yolov3.read_cfg(files[0])
    text = cfg.read_text().replace("=", " =\t").replace(",", ",  ").replace("]\n", "] # é=1\n;\n ")
    for ending, encoding in [("\r\n", "utf-8-sig"), ("\r", "cp1252"), ("\r\n", "utf-16")]:
        cfg.write_bytes(f"# [note]\n\n{text}".replace("\n", ending).encode(encoding))
        found = yolov3.read_cfg(cfg)
        assert found == expected and [x.kind for x in found] == [x.kind for x in expected]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[net]", "net", r"line 1: expected a \[section\]"),
        ("[upsample]", "[reorg]", r"\[reorg\]: a layer must be one of"),
        ("leaky", "mish", "line 6, .* not 'mish'"),
        ("filters=2\n", "filters=two\n", "can't read filters=two"),
        ("stride=2", "stride=0", "stride must be one whole number of at least 1"),
        ("num=9", "scale_x_y=1.2", "scale_x_y is not supported"),
        ("classes=2", "classes=3", "must have 24 filters, not 21"),
        ("from=-3", "from=-300", "from=-300 is not among the 4 earlier layers"),
        ("width=64", "width=70", "can't join shapes"),
        ("mask=6", "mask=9", "anchors must have"),
    ],
)
def test_a_bad_cfg_names_the_cause(files, old, new, message):
    files[0].write_text(files[0].read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        yolov3.Darknet(*files)


def test_weights_must_have_the_right_length(files):
    data, expected = files[1].read_bytes(), rows_of(files)
    for wrong in (data[:-4], data + bytes(4), b""):
        files[1].write_bytes(wrong)
        with pytest.raises(ValueError, match=f"has {len(wrong):,} bytes, but this network needs"):
            yolov3.Darknet(*files)
    files[1].write_bytes(np.array([0, 1, 0, 0], "<i4").tobytes() + data[20:])  # the older header
    np.testing.assert_array_equal(rows_of(files), expected)


def test_suppression_matches_opencv(files):
    import cv2

    rows = rows_of(files)
    boxes, threshold = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]), 0.25
    expected = [
        (scores[kept], number)
        for number, scores in enumerate(rows[:, 5:].T)
        for kept in cv2.dnn.NMSBoxes(boxes.tolist(), scores.tolist(), threshold, 0.45)
    ]
    assert 1 < len(expected) < (rows[:, 5:] > threshold).sum()
    found = [detection[:2] for detection in yolov3.suppress(rows, threshold, 0.45)]
    assert sorted(found) == sorted(expected)


def test_a_box_is_mapped_back_through_the_margins():
    from PIL import Image

    def network(pixels):
        return Tensor([[[0.5, 0.5, 0.5, 0.25, 1, 0.9]]])

    network.width = network.height = 64
    ((_, _, corners),) = yolov3.detect(network, Image.new("RGB", (200, 100)), 0.5, 0.45)
    np.testing.assert_allclose(corners, [[50, 25], [150, 75]])


def test_the_command_line_draws_boxes(files, photo, tmp_path, capsys):
    from PIL import Image, ImageChops

    (names := tmp_path / "names").write_bytes(b"cat\r\ndog\r\n\r\n")
    arguments = [*files, photo, "--names", names, "--threshold", 0.25, "--output"]
    yolov3.main([*map(str, arguments), str(output := tmp_path / "boxes.png")])
    assert {line.split()[1] for line in capsys.readouterr().out.splitlines()} == {"cat", "dog"}
    with Image.open(photo) as before, Image.open(output) as after:
        assert before.size == after.size and ImageChops.difference(before, after).getbbox()
    with pytest.raises(SystemExit):
        yolov3.main([*map(str, arguments), str(photo)])
    assert "would overwrite" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        yolov3.main([*map(str, arguments), str(output), "--threshold", "50"])
    assert "must be from 0 to 1" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gray.png", "gray.pgm"])
def test_an_image_of_16_bits_is_scaled(tmp_path, name):
    from PIL import Image

    Image.fromarray(np.uint16([[0, 51 * 257, 65535]])).save(tmp_path / name)
    assert np.asarray(yolov3.read_image(tmp_path / name))[0, :, 1].tolist() == [0, 51, 255]
