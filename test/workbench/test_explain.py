"""`explain`: what it says of each kernel, and its page."""

import runpy
from html.parser import HTMLParser

import numpy as np
import pytest

from llgrad import Tensor, explain, jit, nn


def ones(*shape):
    return Tensor(np.ones(shape, np.float32))


def two_layers(x, w):
    hidden = (x @ w).relu()
    return (hidden @ w).exp()


def test_each_kernel_has_its_lines_reason_work_and_code():
    report = explain(two_layers, ones(8, 16), ones(16, 16))
    first, second = report.kernels
    assert [line.text for line in first.lines] == ["hidden = (x @ w).relu()"]
    assert [line.text for line in second.lines] == ["return (hidden @ w).exp()"]
    assert (first.after, second.after) == ([], [0])
    assert "again" in first.reason and second.reason == "it is a result"
    assert second.work.operations == 2 * 8 * 16 * 16 + 8 * 16
    assert second.work.nbytes == 4 * (2 * 8 * 16 + 16 * 16)
    assert [stage.name for stage in first.stages] == [
        "kernel",
        "plan",
        "split",
        "legalize",
        "render",
    ]
    assert "define void @phase0" in first.source and "phase0:" in first.assembly
    assert first.seconds > 0 and "unroll" in first.plan
    assert all(text in str(report) for text in ("2 kernels on CPU", first.name, first.reason))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (x + 1).realize() * 2, "realize()"),
        (lambda x: x.cumsum(0) * 2, "scan"),
        (lambda x: x[Tensor([0, 2]) + 1].cumsum(0), "checks indices"),
    ],
)
def test_why_fusion_stopped(function, reason):
    assert any(reason in kernel.reason for kernel in explain(function, ones(5)).kernels)


def test_a_training_step_is_explained_and_not_taken():
    model = nn.Linear(3, 1)
    optimizer = nn.optim.SGD([model.weight], lr=0.5)
    before = model.weight.numpy()

    @jit
    def step(x):
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    assert {kernel.backward for kernel in explain(step, ones(4, 3)).kernels} == {False, True}
    np.testing.assert_array_equal(model.weight.numpy(), before)
    assert model.weight.grad is None


def test_a_numpy_function():
    def smooth(x):
        middle = np.zeros(7)
        middle[:] = np.sqrt(x[2:] + x[:-2])
        x[1:-1] = middle
        total[0] += x.sum()

    x, total = np.arange(9.0), np.zeros(1)
    kernels = explain(smooth, x).kernels
    assert any("np.sqrt" in line.text for kernel in kernels for line in kernel.lines)
    assert any("x.sum()" in line.text for kernel in kernels for line in kernel.lines)
    assert x.tolist() == list(range(9)) and total == 0
    with pytest.raises(RuntimeError, match="can't read a value.*cond"):
        explain(np.linalg.cond, np.eye(3))


def test_a_bad_index_leaves_later_kernels_untimed():
    report = explain(lambda x, at: x[at] * 2, ones(3), Tensor([7]))
    assert report.kernels[-1].seconds == 0 and report.kernels[-1].name in report._repr_html_()


def test_a_function_that_needs_no_kernel():
    assert "0 kernels" in str(report := explain(lambda x: x, ones(3)))
    assert "<svg" not in report._repr_html_()


def test_the_page_stands_alone_and_users_text_stays_text(tmp_path):
    script = tmp_path / "<i>model.py"
    script.write_text(
        "def f(x):\n    return x * 3  # </dd><script>alert(1)</script> \x1b[2J \u202e é\n", "utf-8"
    )
    function = runpy.run_path(str(script))["f"]
    function.__name__ = "</title><img src=x>\udc80"
    report = explain(function, ones(5))
    report.save(tmp_path / "report.html")

    parser, tags, texts = HTMLParser(), {}, []
    parser.handle_starttag = lambda tag, attributes: tags.setdefault(tag, []).extend(attributes)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert {"svg", "rect", "circle", "pre"} <= set(tags)
    assert not {"script", "img", "i", "link"} & set(tags)
    assert all(url.startswith("#") for key, url in tags["a"] if key == "href")
    assert any("<script>alert(1)</script>" in text and "é" in text for text in texts)
    assert not {"\x1b", "\u202e"} & set("".join([str(report), *texts]))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (3, TypeError, "must be a function"),
        (lambda x: None, ValueError, "returns no tensor"),
        (lambda x: x.sum().item(), RuntimeError, "can't read"),
    ],
)
def test_what_cannot_be_explained(function, error, message):
    with pytest.raises(error, match=message):
        explain(function, ones(3))
