"""The arithmetic of the benchmark's report, on made-up times."""

import pytest

from bench import report, targets

MACHINE = {"name": "cpu", "flops": {"float32": 100.0}, "bytes_per_second": 10.0}
CORE = targets.TARGETS["CPU"][0].labels


def row(label="chain", size="4", **seconds):
    times = {name: {"seconds": time, "first_seconds": time + 0.5} for name, time in seconds.items()}
    return {
        "label": label,
        "size": size,
        "dtype": "float32",
        "flops": 0,
        "bytes": 5,
        "times": times,
    }


def markdown(*rows, cores=2):
    machine = MACHINE | {"cores": cores}
    results = {"device": "CPU", "rounds": 3, "versions": {}, "machine": machine, "rows": rows}
    return " ".join(report.markdown(results).split())


def test_speed_is_against_the_fastest_peer_that_ran():
    times = row(llgrad=2, numpy=9, jax=3, **{"llgrad-eager": 1})
    times["times"]["torch"] = {"failure": "wrong result"}
    assert report.speed(times) == 1.5
    assert "torch, on every row: wrong result" in markdown(times)


@pytest.mark.parametrize(("flops", "share"), [(0, 0.25), (100, 0.5)])
def test_the_roofline_is_the_slower_of_memory_and_arithmetic(flops, share):
    assert report.roofline_share(row(llgrad=2) | {"flops": flops}, MACHINE) == share


def test_a_target_needs_every_row_the_mean_and_the_minimum():
    fast = [row(label, llgrad=1, jax=2) for label in CORE]
    slow = row("conv", llgrad=9, jax=1)  # outside the group
    assert "14 of 14 | 2.00x | 1.4x | 2.00x (chain) | 0.9x | met" in markdown(*fast, slow)
    assert "incomplete" in markdown(*fast[1:])
    assert "0.50x (chain) | 0.9x | missed" in markdown(row(llgrad=2, jax=1), *fast[1:])
    assert "missed" in markdown(*(row(label, llgrad=1, jax=1) for label in CORE))


def test_many_cores_have_targets_of_their_own():
    assert "| 0.9x |" in markdown(row(llgrad=1, jax=2))
    assert "| 0.85x |" in markdown(row(llgrad=1, jax=2), cores=16)


def test_the_cold_call_leaves_out_the_kernel():
    assert "llgrad 500 ms, jax 500 ms" in markdown(row(llgrad=1, jax=7))


def test_a_baseline_lends_only_missing_peers_on_the_same_shape():
    fresh = row(numpy=4)
    report.borrow_peers(fresh, {"rows": [row(size="5", torch=1), row(llgrad=1, numpy=2, jax=3)]})
    assert {name: entry["seconds"] for name, entry in fresh["times"].items()} == {
        "numpy": 4,
        "jax": 3,
    }
    assert "3000*" in markdown(fresh) and "earlier run" in markdown(fresh)


def test_eager_steps_are_held_against_eager_pytorch():
    step = row("mlp_step", **{"llgrad-eager": 4, "torch": 2, "torch.compile": 1})
    assert "0.50x (mlp_step) | 0.333x | met" in markdown(step)


def test_a_model_has_its_memory_and_only_cold_first_calls():
    model = row("yolov3", **{"llgrad": 0.5, "torch": 1, "torch.compile": 3.5})
    for entry, megabytes in zip(model["times"].values(), (300, 200, 400)):
        entry |= {"peak_bytes": megabytes * 10**6, "cold": True}
    assert "| 300 | 200 | 400 | missed | 1.00 | 4.00 | 4.0x, met |" in markdown(model)
    model["times"]["torch.compile"]["cold"] = False
    assert "| missed | 1.00 | | |" in markdown(model)
