"""Find objects in an image with YOLOv3, read from Darknet's .cfg and .weights files."""

import argparse
import codecs
import math
import re
from pathlib import Path

import numpy as np

from llgrad import Tensor, jit

NORM_EPSILON = 1e-6
GRAY = (128, 128, 128)  # around an image that has another shape than the network's input
ACTIVATIONS = {"linear": lambda x: x, "leaky": lambda x: x.leaky_relu(0.1)}
# The options that each kind of layer may have. Any other might change its meaning.
OPTIONS = {
    "convolutional": "filters size stride pad padding batch_normalize activation stopbackward",
    "maxpool": "size stride",
    "route": "layers",
    "shortcut": "from activation",
    "upsample": "stride",
    "yolo": "mask anchors classes num jitter ignore_thresh truth_thresh random max thresh",
}


def read_lines(path):
    """The lines of a text file, as any editor saves it."""
    data = Path(path).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.split(r"\r\n|\r|\n", data.decode("utf-16" if is_wide else "utf-8-sig", "replace"))


class Section(dict):
    """The options under one heading of a .cfg file."""

    def __init__(self, kind, place):
        self.kind, self.place = kind, place

    def refuse(self, problem):
        raise ValueError(f"{self.place}, [{self.kind}]: {problem}")

    def numbers(self, key, default=None, kind=int):
        if (text := self.get(key, default)) is None:
            self.refuse(f"{key} is missing")
        try:
            return [kind(part) for part in str(text).removesuffix(",").split(",")]
        except ValueError:
            self.refuse(f"can't read {key}={text}")

    def number(self, key, default=None, least=1):
        number, *others = self.numbers(key, default)
        if others or number < least:
            self.refuse(f"{key} must be one whole number of at least {least}")
        return number

    def activation(self, default=None):
        if (name := self.get("activation", default)) not in ACTIVATIONS:
            found = f"not {name!r}" if name else "but there is none"
            self.refuse(f"the activation must be {' or '.join(ACTIVATIONS)}, {found}")
        return ACTIVATIONS[name]


def read_cfg(path):
    sections = []
    for number, text in enumerate(read_lines(path), 1):
        line, place = re.sub(r"[#;].*|\s", "", text).lower(), f"{path}, line {number}"
        key, equals, value = line.partition("=")
        if heading := re.fullmatch(r"\[(\w+)\]", line):
            sections.append(Section(heading[1], place))
        elif equals and sections:
            sections[-1].setdefault(key, value)  # as in Darknet, the first one counts
        elif line:
            raise ValueError(f"{place}: expected a [section] or its key=value, not {text[:40]!r}")
    if not sections or sections[0].kind not in ("net", "network"):
        raise ValueError(f"{path} must start with a [net] section")
    return sections


# Each layer is made from its section and the (channels, height, width) of the input and of the
# layers so far. It has a `shape`, and is called with those values.


class Convolutional:
    def __init__(self, section, shapes):
        (channels, *extents), size = shapes[-1], section.number("size", 1)
        self.stride, self.activation = section.number("stride", 1), section.activation()
        self.padding = size // 2 if section.number("pad", 0, 0) else section.number("padding", 0, 0)
        filters = section.number("filters", 1)
        self.shape = (filters, *[(n + 2 * self.padding - size) // self.stride + 1 for n in extents])
        self.kernel_shape = (filters, channels, size, size)
        self.vectors = 4 if section.number("batch_normalize", 0, 0) else 1
        self.count = self.vectors * filters + math.prod(self.kernel_shape)  # of its weights

    def load(self, numbers, device):
        """Batch norm is folded into the kernel and the bias."""
        split = self.vectors * self.shape[0]
        bias, *norm = numbers[:split].reshape(self.vectors, -1)
        kernel = numbers[split:].reshape(self.kernel_shape)
        if norm:
            scale, mean, variance = norm
            scale = scale / np.sqrt(variance + NORM_EPSILON)
            kernel *= scale[:, None, None, None]
            bias = bias - mean * scale
        self.kernel, self.bias = Tensor(kernel, device=device), Tensor(bias, device=device)

    def __call__(self, values):
        x = values[-1].conv2d(self.kernel, self.bias, stride=self.stride, padding=self.padding)
        return self.activation(x)


class MaxPool:
    def __init__(self, section, shapes):
        self.stride = section.number("stride", 1)
        self.size = section.number("size", self.stride)
        self.shape = (shapes[-1][0], *[(n - 1) // self.stride + 1 for n in shapes[-1][1:]])

    def __call__(self, values):
        padded = values[-1].pad(((self.size - 1) // 2, self.size // 2) * 2, value=-math.inf)
        return padded.max_pool2d(self.size, self.stride)


def earlier(section, key, shapes):
    """The places in `shapes` of layers that are given by number, or by distance back."""
    places = [len(shapes) + n if n < 0 else n + 1 for n in section.numbers(key)]
    if not all(0 < place < len(shapes) for place in places):
        section.refuse(f"{key}={section[key]} is not among the {len(shapes) - 1} earlier layers")
    return places


class Route:
    def __init__(self, section, shapes):
        self.sources = earlier(section, "layers", shapes)
        joined = [shapes[place] for place in self.sources]
        if len({shape[1:] for shape in joined}) > 1:
            section.refuse(f"can't join shapes {joined}")
        self.shape = (sum(shape[0] for shape in joined), *joined[0][1:])

    def __call__(self, values):
        return Tensor.cat([values[place] for place in self.sources], dim=1)


class Shortcut:
    def __init__(self, section, shapes):
        self.source, *others = earlier(section, "from", shapes)
        self.shape, self.activation = shapes[-1], section.activation("linear")
        if others or shapes[self.source] != self.shape:
            section.refuse(f"from must be one layer of shape {self.shape}")

    def __call__(self, values):
        return self.activation(values[-1] + values[self.source])


class Upsample:
    def __init__(self, section, shapes):
        self.stride = section.number("stride", 2)
        self.shape = (shapes[-1][0], *[n * self.stride for n in shapes[-1][1:]])

    def __call__(self, values):
        return values[-1].repeat_interleave(self.stride, 2).repeat_interleave(self.stride, 3)


class Yolo:
    """Passes its input on. `boxes` reads the detections from that."""

    def __init__(self, section, shapes):
        self.shape, self.classes = shapes[-1], section.number("classes", 20)
        sizes = section.numbers("anchors", kind=float)
        mask = section.numbers("mask") if "mask" in section else range(len(sizes) // 2)
        if len(sizes) % 2 or not all(0 <= 2 * k < len(sizes) for k in mask):
            section.refuse("anchors must have a width and a height for each number in mask")
        if self.shape[0] != (needed := len(mask) * (5 + self.classes)):
            section.refuse(f"the layer before must have {needed} filters, not {self.shape[0]}")
        _, height, width = shapes[0]
        self.anchors = [(sizes[2 * k] / width, sizes[2 * k + 1] / height) for k in mask]

    def __call__(self, values):
        return values[-1]

    def boxes(self, x):
        batch, _, rows, columns = x.shape
        x = x.reshape(batch, len(self.anchors), -1, rows, columns).permute(0, 3, 4, 1, 2)
        column = Tensor.arange(columns, device=x.device).reshape(-1, 1, 1)
        row = Tensor.arange(rows, device=x.device).reshape(-1, 1, 1, 1)
        confidence = x[..., 4:5].sigmoid()
        parts = [
            (x[..., 0:1].sigmoid() + column) / columns,
            (x[..., 1:2].sigmoid() + row) / rows,
            x[..., 2:4].exp() * Tensor(self.anchors, device=x.device),
            confidence,
            x[..., 5:].sigmoid() * confidence,
        ]
        return Tensor.cat(parts, dim=-1).flatten(1, 3)


LAYERS = dict(zip(OPTIONS, (Convolutional, MaxPool, Route, Shortcut, Upsample, Yolo)))


class Darknet:
    def __init__(self, cfg, weights, device=None):
        net, *sections = read_cfg(cfg)
        self.height, self.width = net.number("height"), net.number("width")
        if net.number("channels", 3) != 3:
            net.refuse("channels must be 3")
        self.layers, shapes = [], [(3, self.height, self.width)]
        for section in sections:
            if section.kind not in LAYERS:
                section.refuse(f"a layer must be one of {', '.join(LAYERS)}")
            for key in sorted(set(section) - set(OPTIONS[section.kind].split())):
                section.refuse(f"{key} is not supported")
            self.layers.append(LAYERS[section.kind](section, shapes))
            shapes.append(self.layers[-1].shape)
            if min(shapes[-1]) < 1:
                section.refuse(f"its input of shape {shapes[-2]} is too small")
        counts = {layer.classes for layer in self.layers if isinstance(layer, Yolo)}
        if len(counts) != 1:
            raise ValueError(f"{cfg} must have [yolo] layers, all with one number of classes")
        (self.classes,) = counts
        self.load(Path(weights), device)

    def load(self, path, device):
        layers = [layer for layer in self.layers if isinstance(layer, Convolutional)]
        with open(path, "rb") as file:
            major, minor = (int.from_bytes(file.read(4), "little") for _ in range(2))
            # Then come a revision and a count of images, which version 0.2 made wider.
            header = 16 if (major, minor) < (0, 2) else 20
            needed, size = header + 4 * sum(layer.count for layer in layers), path.stat().st_size
            if size != needed:
                raise ValueError(
                    f"{path} has {size:,} bytes, but this network needs {needed:,}: "
                    "it is cut short, or belongs to another .cfg file"
                )
            file.seek(header)
            for layer in layers:
                layer.load(np.fromfile(file, "<f4", layer.count), device)

    @jit
    def __call__(self, images):
        """From (batch, 3, height, width), between 0 and 1, to a row for each candidate box.

        A row has x, y, width and height as shares of the image, a confidence, and the class scores.
        """
        values, boxes = [images], []
        for layer in self.layers:
            values.append(layer(values))
            if isinstance(layer, Yolo):
                boxes.append(layer.boxes(values[-1]))
        return Tensor.cat(boxes, dim=1)


def suppress(rows, threshold, overlap):
    """Non-maximum suppression within each class. Gives (score, class, corners), best first."""
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    areas, found = rows[:, 2] * rows[:, 3], []
    for number, scores in enumerate(rows[:, 5:].T):
        left = np.flatnonzero(scores > threshold)
        left = left[np.argsort(-scores[left], kind="stable")]
        while len(left):
            best, left = left[0], left[1:]
            found.append((float(scores[best]), number, corners[best]))
            starts = np.maximum(corners[best, :2], corners[left, :2])
            ends = np.minimum(corners[best, 2:], corners[left, 2:])
            shared = (ends - starts).clip(0).prod(1)
            left = left[shared <= overlap * (areas[best] + areas[left] - shared)]
    return sorted(found, key=lambda detection: -detection[0])


def read_image(path):
    """The upright image, in 8-bit RGB."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"can't read {path}: {error}") from None
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def detect(network, image, threshold, overlap, device=None):
    """As `suppress`, with corners in the pixels of a Pillow image."""
    from PIL import Image

    frame = np.array([network.width, network.height])
    size = (min(frame / image.size) * np.array(image.size)).round().clip(1).astype(int)
    margin, framed = (frame - size) // 2, Image.new("RGB", frame.tolist(), GRAY)
    framed.paste(image.resize(size.tolist(), Image.Resampling.BILINEAR), margin.tolist())
    pixels = np.asarray(framed, np.float32).transpose(2, 0, 1)[None] / 255
    rows = network(Tensor(pixels, device=device)).numpy()[0]
    return [
        (score, number, ((box.reshape(2, 2) * frame - margin) / size).clip(0, 1) * image.size)
        for score, number, box in suppress(rows, threshold, overlap)
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cfg", "weights", "image"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--names", type=Path, help="a file with each class's name on a line")
    parser.add_argument("--output", type=Path, default="detections.png", help="%(default)s")
    parser.add_argument("--device", help="CPU or OPENCL")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least score shown")
    parser.add_argument("--overlap", type=float, default=0.45, help="the most that boxes share")
    options = parser.parse_args(arguments)
    if not (0 <= options.threshold <= 1 and 0 <= options.overlap <= 1):
        parser.error("--threshold and --overlap must be from 0 to 1")

    from PIL import Image, ImageColor, ImageDraw

    if Image.registered_extensions().get(options.output.suffix.lower()) not in Image.SAVE:
        parser.error(f"can't write an image as {options.output.name}: try .png or .jpg")
    try:
        image = read_image(options.image)
        if options.output.exists() and options.output.samefile(options.image):
            raise ValueError(f"--output would overwrite {options.image}")
        network = Darknet(options.cfg, options.weights, options.device)
        names = [f"class {number}" for number in range(network.classes)]
        if options.names:
            names = [line.strip() for line in read_lines(options.names) if line.strip()]
        if len(names) != network.classes:
            raise ValueError(f"{options.names} has {len(names)} names, not {network.classes}")
        found = detect(network, image, options.threshold, options.overlap, options.device)
        pen = ImageDraw.Draw(image)
        for score, number, corners in found:
            box = corners.round().astype(int).ravel().tolist()
            print(f"{score:6.1%}  {names[number]}  {box}")
            color = ImageColor.getrgb(f"hsl({360 * number // len(names)}, 100%, 50%)")
            pen.rectangle(box, outline=color, width=2)
            pen.text((box[0] + 3, box[1] + 2), f"{names[number]} {score:.0%}", color)
        image.save(options.output)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
