"""The programs of a checkout, as its `bench_info/*.json` files describe them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

LIBRARIES = ("llgrad", "numpy", "numba")
# The file that each library runs, by the end of its name. Numba's time is its best version's.
VERSIONS = {
    "llgrad": {"llgrad": "numpy"},
    "numpy": {"numpy": "numpy"},
    "numba": {"numba": "numba_n", "numba-parallel": "numba_np", "numba-prange": "numba_npr"},
}
SIZES = ("S", "M", "L", "paper")
TOLERANCES = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5}  # NPBench's, unless a program says


class Program(NamedTuple):
    """One row of the table. The runner takes it in place of a `Case`."""

    label: str
    size: str
    stem: Path  # of its files: with ".py" it makes the inputs, and with "_numpy.py" it is timed
    function: str
    arguments: list[str]
    outputs: list[str]  # the arguments that it is said to write
    parameters: dict[str, Any]
    initializer: tuple[str, list[str], list[str]] | None  # its name, arguments and results
    tolerances: dict[str, float]

    dtype = ""
    flops = 0
    is_model = False

    def file(self, version: str = "") -> Path:
        return Path(f"{self.stem}_{version}.py" if version else f"{self.stem}.py")


def select(root: Path, size: str, only: list[str] | None) -> list[Program]:
    """The programs to run. Raises ValueError unless `root` is a checkout that has them."""
    root = root.expanduser().resolve()
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    if not (files := {path.stem: path for path in sorted(root.glob("bench_info/*.json"))}):
        raise ValueError(
            f"{root} has no bench_info/*.json: --path takes the top folder of a checkout of "
            "https://github.com/spcl/npbench"
        )
    if unknown := [name for name in only or [] if name not in files]:
        raise ValueError(f"NPBench has no program {unknown[0]!r}; choose from {', '.join(files)}")
    return [_read(files[name], root, size) for name in only or files]


def _read(path: Path, root: Path, size: str) -> Program:
    try:
        info = json.loads(path.read_bytes())["benchmark"]
        init = info.get("init")
        program = Program(
            path.stem,
            size,
            root / "npbench/benchmarks" / info["relative_path"] / info["module_name"],
            info["func_name"],
            info["input_args"],
            info.get("output_args", []),
            info["parameters"][size],
            (init["func_name"], init["input_args"], init["output_args"]) if init else None,
            {name: info.get(name, default) for name, default in TOLERANCES.items()},
        )
    except KeyError as error:
        raise ValueError(f"{path} has no entry {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} doesn't describe a program of NPBench: {error}") from error
    if not program.file("numpy").is_file():
        raise ValueError(f"the checkout lacks {program.file('numpy')}")
    return program
