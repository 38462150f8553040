"""Reading the LLGRAD_* environment variables."""

from pathlib import Path

import pytest

from llgrad.settings import MAX_THREADS, Settings

NAMES = ["DEVICE", "NUM_THREADS", "CACHE_DIR", "CPU", "DEBUG"]


def read(**values):
    return Settings.from_environment({f"LLGRAD_{name}": text for name, text in values.items()})


@pytest.mark.parametrize("blank", ["", "  "])
def test_blank_counts_as_unset(blank):
    assert read(**dict.fromkeys(NAMES, blank)) == read() == Settings()


def test_case_and_spaces_are_forgiven():
    found = read(DEVICE=" cl", NUM_THREADS="3\r", CPU="Haswell ", DEBUG=" 2")
    assert found == Settings(device="CL", num_threads=3, cpu="haswell", debug=2)


def test_cache_folder_is_made_absolute():
    assert read(CACHE_DIR="kernels").cache_dir == Path.cwd() / "kernels"
    assert read(CACHE_DIR="~/kernels").cache_dir == Path.home() / "kernels"


@pytest.mark.parametrize("name", ["NUM_THREADS", "DEBUG"])
@pytest.mark.parametrize("text", ["-1", "1.5", "two", "²", pytest.param("9" * 5000, id="long")])
def test_bad_number_names_its_variable(name, text):
    with pytest.raises(ValueError, match=f"LLGRAD_{name} must be a whole number"):
        read(**{name: text})


@pytest.mark.parametrize(("text", "threads"), [("1", 1), ("1,4", 1), ("0", None), ("all", None)])
def test_openmp_limit_is_honoured(text, threads):
    assert Settings.from_environment({"OMP_NUM_THREADS": text}).num_threads == threads
    both = {"OMP_NUM_THREADS": text, "LLGRAD_NUM_THREADS": "3"}
    assert Settings.from_environment(both).num_threads == 3


def test_thread_limits():
    assert read(NUM_THREADS=str(MAX_THREADS)).num_threads == MAX_THREADS
    for count in (0, MAX_THREADS + 1):
        with pytest.raises(ValueError, match=f"from 1 to {MAX_THREADS}"):
            read(NUM_THREADS=str(count))
