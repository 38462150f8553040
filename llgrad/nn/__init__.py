"""Neural networks: layers, optimizers, saved state and datasets."""

from llgrad.nn import datasets, optim, state
from llgrad.nn.layers import Conv1d, Conv2d, ConvTranspose2d, Embedding, Linear
from llgrad.nn.normalization import BatchNorm, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm

__all__ = [
    "BatchNorm",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "datasets",
    "optim",
    "state",
]
