"""The NPBench suite, on a checkout of made-up programs."""

import json

import pytest

from bench.__main__ import main

MAKE = "import numpy as np\ndef make(n): return np.arange(n * 1.0), 2.0"
# Without fresh inputs, a second call would give another answer.
SCALE = "def kernel(x, k):\n    x *= k\n    return x.sum()"
# These misbehave in llgrad's process alone.
OURS = "import os, time\nours = 'llgrad' in os.path.basename(os.environ['LLGRAD_CACHE_DIR'])\n"
PROGRAMS = {
    "crashes": OURS + "if ours: os._exit(7)\n" + SCALE,
    "hangs": OURS + "if ours: time.sleep(600)\n" + SCALE,
    "raises": "def kernel(x, k): return x[len(x)]",
    "scale": SCALE,
    "solves": "import numpy as np\ndef kernel(x, k): return np.linalg.eigvalsh(np.diag(x))",
    "strays": OURS + "def kernel(x, k): x[3] += 1 + ours",
}


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    (root / "bench_info").mkdir(parents=True)
    for name, source in PROGRAMS.items():
        folder = root / "npbench/benchmarks/group" / name
        folder.mkdir(parents=True)
        (folder / f"{name}.py").write_text(MAKE)
        (folder / f"{name}_numpy.py").write_text(source)
        info = {"relative_path": f"group/{name}", "module_name": name, "func_name": "kernel"}
        info |= {"parameters": {"S": {"n": 50}, "M": {"n": 500}}, "input_args": ["x", "k"]}
        info["init"] = {"func_name": "make", "input_args": ["n"], "output_args": ["x", "k"]}
        (root / f"bench_info/{name}.json").write_text(json.dumps({"benchmark": info}))
    return root


def run(checkout, options):
    output = checkout.parent / "results.json"
    arguments = f"--suite npbench --rounds 1 --round-seconds 0.001 {options}".split()
    status = main([*arguments, "--path", str(checkout), "--json", str(output)])
    return status, {row["label"]: row for row in json.loads(output.read_text())["rows"]}


def test_only_right_answers_count_and_failures_are_survived(checkout, capsys):
    files = set(checkout.rglob("*"))
    status, rows = run(checkout, "--only crashes,raises,strays,scale,solves")
    ours = {name: row["times"]["llgrad"] for name, row in rows.items()}
    assert status == 1 and set(checkout.rglob("*")) == files
    assert "status 7" in ours["crashes"]["failure"] and "IndexError" in ours["raises"]["failure"]
    assert "wrong result" in ours["strays"]["failure"] and " in x," in ours["strays"]["failure"]
    assert ours["scale"]["obstacle"] == "" and "seconds" in ours["solves"]
    speeds = [
        rows[x]["times"]["numpy"]["seconds"] / ours[x]["seconds"] for x in ("scale", "solves")
    ]
    mean = (speeds[0] * speeds[1]) ** 0.5
    assert f"NumPy: {mean:.2f}x, the geometric mean of 2 of 5" in capsys.readouterr().out


def test_a_program_that_hangs_is_given_up(checkout):
    status, rows = run(checkout, "--only hangs --timeout 3")
    assert status == 1 and rows["hangs"]["times"]["llgrad"] == {"failure": "no answer in 3 s"}


def test_numba_has_its_best_right_version(checkout, monkeypatch):
    (checkout.parent / "numba.py").write_text("")  # the ports below don't use it
    monkeypatch.setenv("PYTHONPATH", str(checkout.parent), prepend=":")
    ports = {"n": "import time; time.sleep(0.05); return 2 * x.sum()", "np": "return 0"}
    for version, body in (ports | {"npr": "return 2 * x.sum()"}).items():
        path = checkout / f"npbench/benchmarks/group/scale/scale_numba_{version}.py"
        path.write_text(f"def kernel(x, k): {body}")
    status, rows = run(checkout, "--only scale,solves --libraries numba --size M")
    assert status == 0 and rows["scale"]["bytes"] == 8 * 500
    assert rows["scale"]["times"]["numba"]["version"] == "numba-prange"
    assert rows["solves"]["times"]["numba"]["failure"] == "no ordinary form"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs --path"),
        ("--path absent", "absent is not a folder"),
        ("--path npbench", "has no bench_info"),
        ("--path . --only gemm", "no program 'gemm'; choose from crashes"),
        ("--path . --only scale --size L", "scale.json has no entry 'L'"),
        ("--path . --only hangs", "hangs.json doesn't describe a program"),
        ("--path . --only strays", "lacks"),
        ("--path . --libraries torch", "no library 'torch'"),
        ("--path . --timeout 0", "--timeout must be"),
        ("--path . --suite models", "are for --suite npbench"),
    ],
)
def test_bad_arguments_are_named(checkout, arguments, message, monkeypatch, capsys):
    monkeypatch.chdir(checkout)
    (checkout / "bench_info/hangs.json").write_text("{")
    (checkout / "npbench/benchmarks/group/strays/strays_numpy.py").unlink()
    with pytest.raises(SystemExit, match="2"):
        main(["--suite", "npbench", *arguments.split()])
    assert message in capsys.readouterr().err
