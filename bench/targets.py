"""The speeds that each suite aims for."""

from typing import NamedTuple

from bench.cases import CPU_CASES
from bench.libraries import CPU_PEERS
from bench.library import YARDSTICK
from bench.suites import (
    BFLOAT16,
    CONTRACTIONS,
    FIELD,
    LOOPS,
    MODELS,
    NETWORKS,
    PROGRAMS,
    RECURRENT,
    TORCH,
)

MIN_COLD_RATIOS = {"CPU": 3, "OPENCL": 2}  # of torch.compile's first call of a model to llgrad's
MIN_BACKEND_RATIO = 10  # the same, with llgrad as its backend


class Target(NamedTuple):
    """The speed that a group of rows must reach."""

    name: str
    labels: tuple[str, ...]
    minimum: float
    mean: float | None = None
    peers: tuple[str, ...] = CPU_PEERS
    ours: str = "llgrad"
    suite: str = "kernels"


_WORKLOADS = [case.workload for case in CPU_CASES if not case.variant]
_CORE = tuple(_WORKLOADS[: _WORKLOADS.index("dense") + 1])
_OTHER = tuple(case.label for case in CPU_CASES if case.variant and case.workload in _CORE)
_KERNELS = tuple(name for name in _WORKLOADS if not name.endswith(("_step", "_grad")))
_EAGER = {"peers": ("torch",), "ours": "llgrad-eager"}
_PROGRAMS = tuple(case.label for case in PROGRAMS)
_LIBRARY = tuple(case.label for case in YARDSTICK)
_RECURRENT = tuple(case.label for case in RECURRENT)
_BFLOAT16 = tuple(case.label for case in BFLOAT16)
_PYTORCH = ("torch", "torch.compile")
_NUMPY = "llgrad-numpy"
_HALVES = ("bfloat16", "float16")
_STREAMING = ("chain", "sum", "softmax", "layernorm", "transpose")


def _in_halves(name: str, workload: str, minimum: float, mean: float | None = None) -> list[Target]:
    """For a workload's rows in the networks suite: one target for each kind of half."""
    cases = [case for case in NETWORKS if case.workload == workload]
    labels = {half: tuple(x.label for x in cases if x.dtype == half) for half in _HALVES}
    return [Target(f"{name}, {x}", labels[x], minimum, mean, suite="networks") for x in _HALVES]


def _against_onnxruntime(minimum: float) -> list[Target]:
    resnet = tuple(case.label for case in MODELS if case.workload == "resnet18")
    minilm = tuple(case.label for case in TORCH if case.variant.startswith("minilm"))
    return [
        Target(f"{name}, against ONNX Runtime", rows, minimum, peers=("onnxruntime",), suite=suite)
        for name, rows, suite in (("ResNet-18", resnet, "models"), ("MiniLM", minilm, "torch"))
    ]


_IN_BFLOAT16 = Target("bfloat16 products", _BFLOAT16, 0.7, peers=("torch",), suite="bfloat16")
TARGETS = {
    "CPU": (
        Target("chain to dense", _CORE, minimum=0.9, mean=1.4),
        Target("chain to dense, other shapes", _OTHER, minimum=0.9, mean=1.4),
        Target("every kernel", _KERNELS, minimum=0, mean=1.5),
        Target("matmul, against NumPy's BLAS", ("matmul",), minimum=0.9, peers=("numpy",)),
        Target("conv and attention", ("conv", "attention"), minimum=1.1),
        Target("attention with its gradient", ("attention_grad",), 1.5, peers=_PYTORCH),
        Target("training steps", ("mlp_step", "cnn_step"), minimum=1.5),
        Target("mlp_step without jit, against PyTorch eager", ("mlp_step",), 1 / 3, **_EAGER),
        Target("cnn_step without jit, against PyTorch eager", ("cnn_step",), 1 / 1.5, **_EAGER),
        Target(
            "contractions", tuple(x.label for x in CONTRACTIONS), 0.7, 1.1, suite="contractions"
        ),
        _IN_BFLOAT16,
        Target("models", tuple(x.label for x in MODELS), 1.15, peers=_PYTORCH, suite="models"),
        Target(
            "PyTorch's models", tuple(x.label for x in TORCH), 1.0, 1.3, _PYTORCH, suite="torch"
        ),
        *_against_onnxruntime(1.15),
        Target("LSTM and GRU", _RECURRENT, 1.0, peers=("torch",), suite="recurrent"),
        Target("chain to dense, as plain NumPy", _CORE, minimum=0, mean=1.3, ours=_NUMPY),
        Target("tiny, as plain NumPy, against Numba", ("tiny",), 0.2, None, ("numba",), _NUMPY),
        Target("programs", _PROGRAMS, 0.8, 5, ("numpy",), _NUMPY, "programs"),
        Target("loops", tuple(x.label for x in LOOPS), 0.7, 1.3, ("numba",), _NUMPY, "loops"),
        Target("library", _LIBRARY, 0.7, 1.3, ours=_NUMPY, suite="library"),
        Target("field", tuple(x.label for x in FIELD), 0.9, 4, ("numpy",), _NUMPY, "field"),
    ),
    "OPENCL": (
        Target("chain to transpose", _STREAMING, minimum=0.85, mean=1.0),
        Target("matmul", ("matmul",), minimum=0.8),
        Target("matmul, odd sizes", ("matmul_odd",), minimum=0.7),
        Target("matmul, float16", ("matmul_half",), minimum=0.35),
        Target("conv and attention", ("conv", "attention"), minimum=0.5),
        Target("cnn_step, against PyTorch eager", ("cnn_step",), minimum=1.0, peers=("torch",)),
        *_in_halves("matmul", "matmul", 0.75, 0.9),
        *_in_halves("matmul with a bias and GELU", "dense", 1.0),
        *_in_halves("attention", "attention", 0.75),
        *_in_halves("attention with its gradient", "attention_grad", 0.6),
        *_in_halves("convolution", "conv_forward", 0.85),
        Target("sort", ("sort/long", "sort/rows"), 0.7, suite="networks"),
        Target("GPT-2's step, bfloat16", ("gpt2_step/bfloat16",), 0.85, suite="networks"),
        Target("GPT-2's step, float32", ("gpt2_step/float32",), 1.0, suite="networks"),
    ),
}
# From this many cores on, these take the place of the CPU's.
MANY_CORES = 8
_ON_MANY_CORES = (
    Target("every kernel but tiny", tuple(x for x in _WORKLOADS if x != "tiny"), minimum=0.85),
    Target("chain to dense, other shapes", _OTHER, minimum=0.85),
    _IN_BFLOAT16,
    *_against_onnxruntime(1.0),
)


def targets_for(device: str, cores: int) -> tuple[Target, ...]:
    return _ON_MANY_CORES if device == "CPU" and cores >= MANY_CORES else TARGETS[device]
