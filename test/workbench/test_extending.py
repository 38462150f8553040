"""The examples of a user's own rule, plan and device."""

from pathlib import Path

from examples import custom_rule
from llgrad import Device, Tensor, jit, profile
from llgrad.engine import device as registry


def test_the_rule_saves_an_operation(capsys):
    custom_rule.main()
    _, default, ruled, planned = capsys.readouterr().out.splitlines()
    assert "90,000" in default and "60,000" in ruled and "90,000" in planned


def test_an_installed_package_registers_a_device(tmp_path, monkeypatch):
    (info := tmp_path / "poisoned-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: poisoned\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[llgrad.backends]\nPOISONED = custom_device\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(custom_rule.__file__).parent)
    monkeypatch.setattr(registry, "_opened", dict(registry._opened))
    with profile() as p:
        total = jit(lambda x: (x * x).sum())(Tensor([1.0, 2.0, 3.0], device="POISONED"))
    assert (total.item(), total.device) == (14, "POISONED") and "POISONED" in str(p)
    assert set(Device["POISONED"].pool.take(8).bytes) == {0xFF}
