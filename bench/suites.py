"""The suites of cases: the kernels, a sweep of contractions, models, their parts, and programs."""

from functools import partial
from importlib import import_module

from bench import library
from bench.cases import (
    CPU_CASES,
    GPU_CASES,
    Case,
    Input,
    Shape,
    attention,
    attention_grad,
    dense,
    in_words,
    weights,
)

PROMPT, CONTEXT, VOCABULARY = 256, 1024, 50_257  # of GPT-2, in tokens


def _matmul(variant: str, m: int, k: int, n: int, batch: Shape = (), **fields: object) -> Case:
    a, b = Input((*batch, m, k)), Input((*batch, k, n))
    flops = 2 * m * k * n * (batch[0] if batch else 1)
    size = f"{in_words(a.shape)} @ {in_words(b.shape)}"
    return Case("matmul", (a, b), size, flops, variant)._replace(**fields)


def convolutions(
    variant: str, image: Shape, channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[Case]:
    """A convolution that is padded by half its kernel, and its two gradients."""
    batch, inputs, side, _ = image
    reduced = (side - 1) // stride + 1
    x, w = Input(image), weights(channels, inputs // groups, kernel, kernel)
    y = Input((batch, channels, reduced, reduced))
    flops = 2 * batch * channels * reduced**2 * inputs // groups * kernel**2
    settings = (("stride", stride), ("padding", kernel // 2), ("groups", groups))
    size = f"{in_words(image)} to {channels}"
    return [
        Case(workload, operands, size, flops, variant, settings=settings + more)
        for workload, operands, more in (
            ("conv_forward", (x, w), ()),
            ("conv_input_grad", (y, w), (("shape", x.shape),)),
            ("conv_weight_grad", (y, x), (("shape", w.shape),)),
        )
    ]


CONTRACTIONS = [
    *(_matmul(str(n), n, n, n) for n in (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)),
    _matmul("tall", 65_536, 64, 64),
    _matmul("wide", 64, 64, 65_536),
    _matmul("deep", 64, 65_536, 64),
    _matmul("thin", 4096, 1024, 8),
    _matmul("few_rows", 8, 4000, 10_000),
    _matmul("flat", 4, 1024, 4096),
    _matmul("outer", 2048, 16, 2048),
    _matmul("batched-4", 4, 4, 4, (65_536,)),
    _matmul("batched-16", 16, 16, 16, (4096,)),
    _matmul("batched-64", 64, 64, 64, (256,)),
    _matmul("TN", 512, 512, 512, transposed=(0,)),
    _matmul("NT", 512, 512, 512, transposed=(1,)),
    _matmul("TT", 512, 512, 512, transposed=(0, 1)),
    *(_matmul(f"float64-{n}", n, n, n, dtype="float64") for n in (64, 256, 1024)),
    *convolutions("1x1", (8, 256, 28, 28), 128, 1),
    *convolutions("3x3", (8, 64, 56, 56), 64, 3),
    *convolutions("3x3-small", (8, 256, 14, 14), 256, 3),
    *convolutions("3x3-stride-2", (8, 64, 56, 56), 128, 3, stride=2),
    *convolutions("7x7-stride-2", (8, 3, 224, 224), 64, 7, stride=2),
    *convolutions("depthwise", (8, 128, 56, 56), 128, 3, groups=128),
]


def _resnet(batch: int) -> Case:
    image, flops = Input((batch, 3, 224, 224)), batch * 3_628_000_000
    size = in_words(image.shape)
    return Case("resnet18", (image,), size, flops, f"batch-{batch}", parameters=11_690_000)


def _yolo() -> Case:
    image = Input((1, 3, 416, 416), bounds=(0, 1))
    return Case("yolov3", (image,), in_words(image.shape), 65_864_000_000, parameters=61_920_000)


def _gpt2(workload: str, count: int, size: str) -> Case:
    tokens = Input((count,), bounds=(0, VOCABULARY), integer=True)
    layers, logits = 12 * 12 * 768**2, VOCABULARY * 768  # only the last token has logits
    return Case(
        workload, (tokens,), size, 2 * (count * layers + logits), parameters=layers + logits
    )


# Only the convolutions and the linear layers are counted.
MODELS = [
    _resnet(1),
    _resnet(8),
    _yolo(),
    _gpt2("gpt2_prompt", PROMPT, f"{PROMPT} tokens"),
    _gpt2("gpt2_decode", 1, f"1 token, after {PROMPT}"),
]


def _program(name: str, *inputs: Input | Shape) -> Case:
    given = tuple(x if isinstance(x, Input) else Input(x) for x in inputs)
    return Case(name, given, in_words(given[0].shape), dtype="float64", is_program=True)


def _uniform(low: float, high: float, *shape: int) -> Input:
    return Input(shape, bounds=(low, high))


def _classes(count: int, rows: int) -> Input:
    return Input((rows,), bounds=(0, count), integer=True)


PROGRAMS = [
    _program("heat", _uniform(0, 1, 1000, 1000)),
    _program("wave", (600, 600), _uniform(1, 2, 600, 600)),
    _program("nbody", (700, 3), (700, 3), _uniform(0, 1, 700)),
    _program("kmeans", (100_000, 4)),
    _program("haversine", *[_uniform(-80, 80, 1_000_000, 2)] * 2),
    _program("edges", _uniform(0, 1, 1080, 1920, 3)),
    _program("tone_map", _uniform(10, 240, 1080, 1920, 3)),
    _program("asian_option", (20_000, 252)),
    _program("poisson", _uniform(0, 1, 300, 300)),
    _program("conjugate_gradient", (500, 500)),
    _program("logistic_regression", (200_000, 20), _classes(2, 200_000), Input((20,), 0.2)),
    _program("softmax_regression", (20_000, 50), _classes(10, 20_000)),
    _program("mandelbrot", _uniform(-2, 0.6, 800), _uniform(-1.2, 1.2, 600)),
    _program("life", (1000, 1000)),
    _program("lattice_boltzmann", _uniform(0.95, 1.05, 9, 200, 600)),
    _program("pairwise_distances", (1500, 8), (1200, 8)),
    _program("rolling_statistics", _uniform(90, 110, 500_000)),
    _program("radial_profile", _uniform(0, 1, 1500, 1500)),
    _program("gaussian_mixture", (200_000,)),
    _program("lorenz", (50_000, 3)),
]

LOOPS = [
    _program("edit_distance", _classes(4, 1000), _classes(4, 1000)),
    _program("time_warping", (1000,), (1000,)),
    _program("knapsack", Input((200,), bounds=(1, 100), integer=True), _uniform(0, 1, 200)),
    _program("biquad", (32, 30_000)),
    _program("bilateral", _uniform(0, 1, 200, 200)),
    _program("breadth_first", Input((100_000, 6), bounds=(0, 100_000), integer=True)),
    _program("components", Input((100_000, 2), bounds=(0, 100_000), integer=True)),
    _program("escape_times", (400,), (300,)),
    _program("pair_forces", (700, 3)),
    _program("pair_energy", (700, 3)),
    _program("fnv_hashes", Input((20_000, 64), bounds=(0, 256), integer=True)),
    _program("count_keys", _classes(150_000, 300_000)),
    _program("collatz_lengths", _classes(1_000_000, 20_000)),
    _program("insertion_sort", (2500,)),
]


def _field_arguments(label: str) -> tuple[object, ...]:
    return import_module("bench.field").ARGUMENTS[label]()  # only this suite needs SciPy


def _field(label: str, size: str, dtype: str = "float64") -> Case:
    workload, _, variant = label.partition("/")
    arguments = partial(_field_arguments, label)
    return Case(workload, (), size, 0, variant, dtype, is_program=True, arguments=arguments)


FIELD = [
    _field("navier_stokes", "256x256"),
    _field("kalman", "1000 steps"),
    _field("particle_filter", "100x10000"),
    _field("gp_nll", "800x3"),
    _field("ode_loss", "1500 steps"),
    _field("dtw", "200x200"),
    _field("thomas/one", "20000"),
    _field("thomas/batched", "1000x2000"),
    _field("implied_volatility", "200000"),
    _field("stack_and_detect", "12x256x256", "float32"),
    _field("sparse_cg", "40000 rows"),
    _field("wet_bulb", "1000000"),
    _field("diffusion", "600x600, 1000 steps"),
]

TOKENS = 8192  # in a transformer's batch


def _layer(name: str, inputs: int, outputs: int, tokens: int = TOKENS) -> list[Case]:
    """The three products that train a linear layer."""
    return [
        _matmul(name, tokens, inputs, outputs, transposed=(1,)),
        _matmul(f"{name}-dx", tokens, outputs, inputs),
        _matmul(f"{name}-dw", outputs, tokens, inputs, transposed=(0,)),
    ]


def _decoding(variant: str, batch: int, heads: int, groups: int, keys: int, depth: int) -> Case:
    query, cache = Input((batch, heads, 1, depth)), Input((batch, groups, keys, depth))
    size = f"{heads} heads on {in_words(cache.shape)}"
    return Case("decoding", (query, cache, cache), size, variant=variant)


def _sorting(workload: str, variant: str, *shape: int) -> Case:
    return Case(workload, (Input(shape),), in_words(shape), variant=variant)


def gpt2_step(dtype: str) -> Case:
    """A step of AdamW. The weights are float32, and the products and attention are in `dtype`."""
    shapes, linear = ((TOKENS // CONTEXT, CONTEXT), (TOKENS,)), 12 * 12 * 768**2 + VOCABULARY * 768
    inputs = tuple(Input(shape, bounds=(0, VOCABULARY), integer=True) for shape in shapes)
    flops, size = 6 * TOKENS * (linear + 12 * CONTEXT * 768), in_words(shapes[0])
    settings = (("in_halves", dtype == "bfloat16"),)
    return Case("gpt2_step", inputs, size, flops, dtype, dtype, (), settings, parameters=linear)


_IN_HALVES = [
    *_layer("qkv", 768, 2304),
    *_layer("projection", 768, 768),
    *_layer("up", 768, 3072),
    *_layer("down", 3072, 768),
    *_layer("large", 4096, 11008, 4096),
    dense(TOKENS, 768, 3072)._replace(variant="up"),
    attention(8, 12, 1024, 64)._replace(variant="64"),
    attention(2, 16, 4096, 128)._replace(variant="128"),
    attention_grad(8, 12, 1024, 64)._replace(variant="64"),
    attention_grad(2, 16, 4096, 128)._replace(variant="128"),
    _decoding("one", 1, 32, 8, 8192, 128),
    _decoding("batch", 16, 32, 8, 4096, 128),
    convolutions("56", (64, 64, 56, 56), 64, 3)[0],
    convolutions("14", (64, 256, 14, 14), 256, 3)[0],
    convolutions("1x1", (64, 256, 56, 56), 64, 1)[0],
]
# What a language model or a ResNet asks of a GPU.
NETWORKS = [
    *[case._replace(dtype="bfloat16") for case in _IN_HALVES],
    *[case._replace(dtype="float16", variant=f"{case.variant}/float16") for case in _IN_HALVES],
    attention_grad(8, 12, 1024, 64)._replace(variant="float32"),
    _sorting("sort", "long", 10_000_000),
    _sorting("sort", "rows", 64, VOCABULARY),
    _sorting("top_50", "rows", 64, VOCABULARY),
    gpt2_step("bfloat16"),
    gpt2_step("float32"),
]


def _tokens(*shape: int) -> Input:
    return Input(shape, bounds=(1000, 30_000), integer=True)


def _transformers(name: str, gigaflops: float, *inputs: Input, classes: int = 0) -> Case:
    """A forward pass, or with a number of classes, a step of training."""
    labels = [_classes(classes, inputs[0].shape[0])] if classes else []
    workload, size = "transformers_step" if classes else "transformers", in_words(inputs[0].shape)
    settings = (("name", name),)
    return Case(workload, (*inputs, *labels), size, int(gigaflops * 1e9), name, settings=settings)


# Models as PyTorch's users have them. Here "llgrad" is the backend of `torch.compile`.
TORCH = [
    _transformers("bert", 22, _tokens(1, 128)),
    _transformers("minilm", 11, _tokens(8, 64)),
    _transformers("minilm", 1.4, _tokens(1, 64))._replace(variant="minilm/batch-1"),
    _transformers("gpt2", 65, _tokens(1, 256)),
    _transformers("smollm2", 35, _tokens(1, 128)),
    _transformers("vit", 35, Input((1, 3, 224, 224))),
    _transformers("resnet50", 33, Input((4, 3, 224, 224))),
    _transformers("whisper", 41, Input((1, 80, 3000)), _tokens(1, 32)),
    _transformers("bert-classifier", 268, _tokens(4, 128), classes=2),
    _transformers("resnet50", 195, Input((8, 3, 224, 224)), classes=1000),
]


def _recurrent(kind: str, variant: str, *sizes: int, trains: bool) -> Case:
    """One layer's outputs, or with `trains`, the gradients of its input and its weights."""
    steps, batch, inputs, hidden = sizes
    gates = hidden * (4 if kind == "LSTM" else 3)
    x, bias = Input((steps, batch, inputs)), Input((gates,), 0.1)
    operands = x, weights(gates, inputs), weights(gates, hidden), bias, bias
    flops = (6 if trains else 2) * steps * batch * gates * (inputs + hidden)
    label, size = f"{kind.lower()}-{variant}{'-grad' * trains}", f"{in_words(x.shape)} to {hidden}"
    settings = (("kind", kind), ("trains", trains))
    return Case("recurrent", operands, size, flops, label, settings=settings)


RECURRENT = [
    _recurrent(kind, *case, trains=trains)
    for kind in ("LSTM", "GRU")
    for case in (("wide", 100, 32, 128, 256), ("long", 500, 8, 32, 64), ("one", 200, 1, 64, 128))
    for trains in (False, True)
]

_PAIRED = [
    *(_matmul(str(n), n, n, n) for n in (256, 512, 1024, 2048)),
    _matmul("odd", 1001, 999, 1003),
    _matmul("TN", 1024, 1024, 1024, transposed=(0,)),
    _matmul("NT", 1024, 1024, 1024, transposed=(1,)),
    _matmul("TT", 1024, 1024, 1024, transposed=(0, 1)),
    _matmul("batched", 256, 64, 256, (24,)),
    *(_matmul(f"{rows}-rows", rows, 2048, 4096, transposed=(1,)) for rows in (4, 16, 64)),
    *_layer("up", 768, 3072, 512),
    dense(512, 768, 3072)._replace(variant="up"),
    *convolutions("1x1", (8, 256, 28, 28), 128, 1),
    *convolutions("3x3", (8, 64, 56, 56), 64, 3),
    *convolutions("3x3-small", (8, 256, 14, 14), 256, 3),
]
# For a CPU with instructions that multiply bfloat16, such as AMX.
BFLOAT16 = [case._replace(dtype="bfloat16") for case in _PAIRED]

_OTHER_SUITES = {
    "contractions": CONTRACTIONS,
    "bfloat16": BFLOAT16,
    "models": MODELS,
    "programs": PROGRAMS,
    "loops": LOOPS,
    "networks": NETWORKS,
    "recurrent": RECURRENT,
    "torch": TORCH,
    "library": library.CASES,
    "field": FIELD,
}
SUITES = ("kernels", *_OTHER_SUITES)


def select(device: str, shapes: str, only: list[str] | None, suite: str = "kernels") -> list[Case]:
    """The cases to run. `only` holds workloads, or labels such as "softmax/short"."""
    cases = CPU_CASES if device == "CPU" else GPU_CASES
    if suite != "kernels":
        cases, shapes = _OTHER_SUITES[suite], "all"
    workloads = dict.fromkeys(case.workload for case in cases)
    known = {*workloads, *(case.label for case in cases)}
    if unknown := [name for name in only or [] if name not in known]:
        choices = ", ".join(workloads)
        raise ValueError(f"{device} has no workload {unknown[0]!r}; choose from {choices}")

    def wanted(case: Case) -> bool:
        if only and case.variant and case.label in only:
            return True
        in_shapes = shapes in ("all", "other" if case.variant else "yardstick")
        return in_shapes and (not only or case.workload in only)

    if chosen := [case for case in cases if wanted(case)]:
        return chosen
    raise ValueError(f"{device} has no such workload with --shapes {shapes}")
