"""`make gpu`, on a CPU at tiny sizes."""

import json
import subprocess
import sys

import pytest
from harness import ROOT


def benchmark(folder, *words):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device", "cpu", "--out", folder, *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_every_kind_of_row_is_measured_and_one_that_is_stopped_loses_no_other(tmp_path):
    rows = ["gaunt-tf32-eager", "v1-bf16-eager", "v2_31M-fp32-eager", "v3-fp32-eager", "calculator_64-fp32-eager"]
    rows += ["gearnet-fp32-eager", "grid-fp32-eager", "nerf-bf16-eager"]
    first = benchmark(tmp_path, *rows, "tests-memory")
    assert first.returncode == 0, first.stdout + first.stderr
    figures = {row: {} for row in [*rows, "tests-memory"]}
    for line in map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines()):
        figures[line["row"]] |= line
    assert all(figures[row][name] > 0 for row in rows for name in ("rate", "peak_mib", "launches", "busy"))
    assert figures["gaunt-tf32-eager"]["force_error"] < 1e-4 < figures["v1-bf16-eager"]["force_error"]

    second = benchmark(tmp_path, "v1-fp32-eager", "v3-tf32-eager", "--seconds", "0.5")
    assert second.returncode == 1
    table = (tmp_path / "table.txt").read_text()
    assert all(f"\n{row} " in table for row in rows) and "tests-memory: 1 skipped" in table
    assert "v1-fp32-eager: stopped after" in table and "v3-tf32-eager: not run" in table
