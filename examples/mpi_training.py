"""Data-parallel training on MPI: `mpiexec -n 2 python examples/mpi_training.py`.

Each rank takes a share of every batch, and the ranks average their gradients. So the weights are
the same for any number of ranks, up to rounding. The task is to tell three spirals apart.
"""

import argparse
import os
import sys
import traceback

import numpy as np

CLASSES, HIDDEN = 3, 64


def spirals(random, count):
    labels, radius = random.integers(CLASSES, size=count), random.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + random.normal(0, 0.2, count)
    return np.float32([radius * np.cos(angle), radius * np.sin(angle)]).T, labels


def train(world, options):
    from llgrad import Tensor, jit, nn  # only now, since llgrad reads its settings on import

    Tensor.manual_seed(options.seed)  # every rank starts with the same weights
    layers = [nn.Linear(2, HIDDEN), Tensor.tanh, nn.Linear(HIDDEN, HIDDEN), Tensor.tanh]
    layers.append(nn.Linear(HIDDEN, CLASSES))
    weights = nn.state.get_parameters(layers)
    for weight in weights:
        weight.to_(options.device)
    optimizer = nn.optim.SGD(weights, lr=0.2, momentum=0.9)

    @jit
    def gradients(points, labels):
        """This rank's part of the batch's loss and of each gradient, in one message."""
        losses = points.sequential(layers).cross_entropy(labels, reduction="sum")
        loss = losses / options.batch
        return Tensor.cat([x.flatten() for x in (loss, *loss.gradient(*weights))])

    @jit
    def update(message):
        _, *parts = message.split([1, *[weight.numel() for weight in weights]])
        for weight, part in zip(weights, parts):
            weight.grad = part.reshape(weight.shape)
        optimizer.step()
        optimizer.zero_grad()

    random, share = np.random.default_rng(options.seed), slice(world.rank, None, world.size)
    with Tensor.train():
        for number in range(1, options.steps + 1):
            batch = [Tensor(x[share], options.device) for x in spirals(random, options.batch)]
            own = gradients(*batch).numpy()
            world.Allreduce(own, total := np.empty_like(own))
            update(Tensor(total, options.device))
            if world.rank == 0 and (number % 50 == 0 or number == options.steps):
                print(f"step {number}: loss {total[0]:.6f}", flush=True)
    if world.rank == 0:
        points, labels = spirals(random, 1000)
        guesses = Tensor(points, options.device).sequential(layers).argmax(axis=1).numpy()
        print(f"ranks: {world.size}, test accuracy: {(guesses == labels).mean():.1%}")
        if options.save:
            nn.state.safe_save(nn.state.get_state_dict(layers), options.save)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default=os.environ.get("LLGRAD_DEVICE", "CPU"), help="or OPENCL"
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=256, help="over all the ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", metavar="FILE", help="where the weights go, as safetensors")
    options = parser.parse_args(arguments)

    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if options.steps < 1 or options.batch < world.size:
        parser.error("--steps must be at least 1, and --batch at least the number of ranks")
    if options.seed < 0:
        parser.error("--seed must be at least 0")
    neighbors = world.Split_type(MPI.COMM_TYPE_SHARED).size  # they share this machine's cores
    if neighbors > 1:
        os.environ.setdefault("LLGRAD_NUM_THREADS", str(max(os.cpu_count() // neighbors, 1)))
    try:
        train(world, options)
    except Exception as error:
        is_usage = isinstance(error, OSError | ValueError)  # such as an unknown device
        report = f"{parser.prog}: error: {error}" if is_usage else traceback.format_exc()
        print(report, file=sys.stderr, flush=True)
        world.Abort(1)  # or the other ranks would wait for this one for ever


if __name__ == "__main__":
    main()
