"""Train a small CNN on MNIST or Fashion-MNIST. Each whole step is one compiled function."""

import argparse
import math
import time
from pathlib import Path

from tqdm import trange

from llgrad import Tensor, jit, nn, no_grad

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
BATCH = 128
PEAK_LR = 4e-3
TEST_BATCH = 500


class Model:
    def __init__(self):
        self.conv1, self.norm1 = nn.Conv2d(1, 32, 3, padding=1, bias=False), nn.BatchNorm(32)
        self.conv2, self.norm2 = nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.BatchNorm(64)
        self.hidden, self.output = nn.Linear(64 * 7 * 7, 128), nn.Linear(128, 10)

    def __call__(self, images):
        x = images.float() / 255
        x = self.norm1(self.conv1(x)).max_pool2d().relu()
        x = self.norm2(self.conv2(x)).max_pool2d().relu()
        return self.output(self.hidden(x.flatten(1)).relu())


def learning_rate(progress):
    """A short warm-up, and then half a cosine down to zero."""
    return PEAK_LR * min(1, 10 * progress) * (1 + math.cos(math.pi * progress)) / 2


def train(model, images, labels, steps, wrap):
    optimizer = nn.optim.Adam(nn.state.get_parameters(model))

    @wrap
    def step():
        picked = Tensor.randint(BATCH, high=len(images), device=images.device)
        optimizer.zero_grad()
        loss = model(images[picked]).cross_entropy(labels[picked])
        loss.backward()
        optimizer.step()
        return loss

    with Tensor.train():
        for number in (bar := trange(steps)):
            optimizer.lr = learning_rate((number + 0.5) / steps)
            loss = step().item()
            bar.set_description(f"loss {loss:.3f}", refresh=False)
    return loss


def accuracy(model, images, labels, wrap):
    @wrap
    def correct(images, labels):
        return (model(images).argmax(axis=1) == labels).sum()

    batches = [slice(start, start + TEST_BATCH) for start in range(0, len(images), TEST_BATCH)]
    with no_grad():
        return sum(correct(images[batch], labels[batch]).item() for batch in batches) / len(images)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        metavar="FOLDER",
        default=DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else None,
        help="the four IDX files (default: Debian's Fashion-MNIST, or else a download of it)",
    )
    parser.add_argument("--device", help="CPU or OPENCL")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-jit", action="store_true", help="build each step's graph anew")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        data = nn.datasets.mnist(options.data, fashion=True, device=options.device)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    Tensor.manual_seed(options.seed)
    model = Model()
    for parameter in nn.state.get_parameters(model):
        parameter.to_(data[0].device)
    Tensor.manual_seed(options.seed + 1)  # each device counts its own draws: start them level
    wrap = (lambda function: function) if options.no_jit else jit
    start = time.perf_counter()
    loss = train(model, *data[:2], options.steps, wrap)
    print(f"{options.steps} steps in {time.perf_counter() - start:.1f} s")
    print(f"last loss: {loss:.6f}")
    print(f"test accuracy: {accuracy(model, *data[2:], wrap):.2%}")


if __name__ == "__main__":
    main()
