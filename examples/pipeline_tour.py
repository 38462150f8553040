"""Take a training step through the compiler by hand: graph, schedule, programs, results."""

import argparse
from pathlib import Path

import numpy as np

from llgrad import Tensor, nn
from llgrad.engine import ExecItem, lower_schedule_item

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist


def tour(X, Y, steps, show_source):
    X = X.float().flatten(1) / 255
    X -= X.mean()
    X.realize()

    hidden = Tensor.kaiming_uniform(128, 784, device=X.device)
    output = Tensor.kaiming_uniform(10, 128, device=X.device)
    optimizer = nn.optim.SGD([hidden, output], lr=0.1)
    before = hidden.numpy(), output.numpy()

    for step in range(steps):
        # These lines only build a graph. Nothing is computed yet.
        picked = Tensor.randint(128, high=len(X), device=X.device)
        logits = (X[picked] @ hidden.T).relu() @ output.T
        optimizer.zero_grad()
        logits.sparse_categorical_crossentropy(Y[picked]).backward()
        optimizer.schedule_step()

        # Scheduling cuts the graph into kernels. Lowering compiles one, or finds it in a cache.
        for number, item in enumerate(Tensor.schedule(hidden, output)):
            program = lower_schedule_item(item).prg
            if step == 0:
                print(f"--- item {number} ---\n{item}")
                if show_source:
                    print(program.src)
            ExecItem(program, item.bufs).run()

    for name, old, new in zip(("hidden", "output"), before, (hidden, output)):
        print(f"{name} weights changed by {np.abs(new.numpy() - old).mean():.3e} on average")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        metavar="FOLDER",
        default=DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else None,
        help="the four IDX files (default: Debian's Fashion-MNIST, or else a download of MNIST)",
    )
    parser.add_argument("--device", help="CPU or OPENCL")
    parser.add_argument("--steps", type=int, default=1, help="only the first is printed")
    parser.add_argument("--source", action="store_true", help="print each program's source too")
    options = parser.parse_args(arguments)
    try:
        images, labels, _, _ = nn.datasets.mnist(options.data, device=options.device)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tour(images, labels, options.steps, options.source)


if __name__ == "__main__":
    main()
