"""The GPU benchmark, as far as a CPU can run it."""

import re

import pytest

from benchmarks import gpu


def test_it_measures_and_can_fail(monkeypatch, capsys):
    allowed = gpu.TOLERANCE["bfloat16"]
    monkeypatch.setitem(gpu.TOLERANCE, "bfloat16", 1e-6)
    with pytest.raises(SystemExit, match="disagrees"):
        gpu.main(["--device=cpu", "--dtype=bfloat16", "--shape=gpt2", "--layers=1", "--examples=2"])
    printed = capsys.readouterr().out
    assert "| mean-positional |" in printed
    assert float(re.search(r"on the CPU is (\S+)", printed)[1]) < allowed
