"""Small datasets in MNIST's file format."""

import gzip
import struct

import numpy as np

NAMES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]


def encode(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_dataset(folder, train=40, test=10, compress=True):
    """Write noisy images in which the label says which rows are bright. Gives the four arrays."""
    rng = np.random.default_rng(0)
    arrays = []
    for count in (train, test):
        labels = rng.integers(0, 10, count)
        bright = np.arange(28)[:, None] // 3 == labels[:, None, None]
        arrays += [rng.integers(0, 50, (count, 28, 28)) + 200 * bright, labels]
    for name, array in zip(NAMES, arrays):
        if compress:
            (folder / f"{name}.gz").write_bytes(gzip.compress(encode(array)))
        else:
            (folder / name).write_bytes(encode(array))
    return arrays
