"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from llgrad import Tensor
from support.idx_files import write_dataset

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.mark.stress
@each_page
def test_code_blocks_run(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    (tmp_path / "mnist").mkdir()
    write_dataset(tmp_path / "mnist")
    script = tmp_path / "page.py"
    code = "\n".join(blocks)
    calls = [f"{name}()" for name in re.findall(r"^def (test_\w+)\(\)", code, re.MULTILINE)]
    script.write_text("\n".join([code, *calls]), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@each_page
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_listed_methods_exist():
    table = (ROOT / "docs" / "tensor.md").read_text("utf-8").partition("| for | methods |")[2]
    names = re.findall(r"`(\w+)`", table)
    assert names and [name for name in names if not hasattr(Tensor, name)] == []
