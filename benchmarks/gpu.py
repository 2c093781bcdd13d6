"""The CUDA tests, and one table of speeds on a GPU. It needs no network and no outside data.

Each part ends within eight minutes. Each row has a process and a time limit of its own, and its figures go to
results.jsonl as they come, so a row that fails loses no other. The table has the latest figures of every row in that
file. The data are generated, and gpu_row.py has the method and the sizes.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1].resolve()
sys.path.insert(0, str(ROOT))  # a borrowed machine may not have nnet installed

from nnet.console import table  # noqa: E402
from nnet.subprocesses import available_cores  # noqa: E402

PART_SECONDS = 470
COMPILE_SECONDS = 330
MIN_SECONDS = 15  # with less left, a row could not even start
CORES_PER_JOB = 4
NETWORKS = ("gaunt", "v2_31M", "v1", "v3")


class Row(NamedTuple):
    subject: str  # of gpu_row.py, or "tests"
    precision: str = "fp32"
    mode: str = "eager"  # or "compiled"; for tests, a key of `TESTS`
    seconds: float = 90

    @property
    def name(self) -> str:
        return f"tests-{self.mode}" if self.subject == "tests" else f"{self.subject}-{self.precision}-{self.mode}"


TESTS = {"eager": "not compile and not exhausts", "memory": "exhausts", "compiled": "compile"}  # for pytest's -k


def _compiled(precision: str) -> list[Row]:
    return [Row(network, precision, "compiled", seconds=240) for network in NETWORKS]


# The parts, and the rows of each, are in the order of their worth.
PARTS = {
    "tests": [Row("tests", mode="eager", seconds=400), Row("tests", mode="memory")],
    "eager": [Row(network, precision) for precision in ("bf16", "fp32", "tf32") for network in NETWORKS],
    "compiled-bf16": _compiled("bf16"),
    "others": [
        *(Row(subject) for subject in ("calculator_64", "calculator_1000", "gearnet", "grid")),
        Row("gearnet", "bf16"),
        Row("nerf", "bf16"),
    ],
    "compiled-tests": [Row("tests", mode="compiled", seconds=PART_SECONDS)],
    "compiled-fp32": _compiled("fp32"),
    "compiled-tf32": _compiled("tf32"),
}
COLUMNS = {
    "batch": ("batch", "{}"),
    "rate": ("a second", "{:,.1f}"),
    "unit": ("of", "{}"),
    "step_ms": ("step, ms", "{:,.1f}"),
    "peak_mib": ("peak MiB", "{:,.0f}"),
    "launches": ("launches", "{:,.0f}"),
    "waits": ("waits", "{:.1f}"),
    "busy": ("busy", "{:.0%}"),
    "force_error": ("force error", "{:.1e}"),
    "first_step": ("first step, s", "{:.0f}"),
    "compile_seconds": ("compiling, s", "{:.0f}"),
}


class Session:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder = folder
        self.device = device
        self.results = folder / "results.jsonl"
        self.jobs = max(available_cores() // CORES_PER_JOB, 1)

    def run_part(self, rows: list[Row], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for row in rows:
            self._note(row, started=True)
        # Compiling leaves the GPU idle, so the rows first fill torch's cache side by side. They are timed one by one.
        to_compile = [row for row in rows if row.mode == "compiled" and row.subject != "tests"]
        if len(to_compile) > 1 and self.jobs > 1:
            end = min(deadline, time.monotonic() + COMPILE_SECONDS)
            with ThreadPoolExecutor(self.jobs) as pool:
                list(pool.map(lambda row: self._fill_cache(row, end), to_compile))
        for row in rows:
            limit = min(row.seconds, deadline - time.monotonic())
            log = self.folder / f"{row.name}.log"
            if limit < min(MIN_SECONDS, seconds / 2):
                self._note(row, fault="not run: its part was out of time")
            elif row.subject == "tests":
                fault = _run(self._pytest(row), log, limit)
                self._note(row, fault=fault, outcome=_test_counts(log))
            else:
                self._note(row, fault=_run(self._measurement(row), log, limit))
            print(row.name, json.dumps(self.latest()[row.name]), flush=True)

    def _fill_cache(self, row: Row, deadline: float) -> None:
        command = [*self._measurement(row), "--first_step_only"]
        _run(command, self.folder / f"{row.name}.compiling.log", deadline - time.monotonic())

    def _measurement(self, row: Row) -> list[str]:
        script = str(ROOT / "benchmarks/gpu_row.py")
        return [sys.executable, script, row.subject, row.precision, row.mode, self.device, str(self.results)]

    def _pytest(self, row: Row) -> list[str]:
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "tests/cuda", "-k", TESTS[row.mode]]
        if self.device == "cuda":
            command.append("--cuda")
        if row.mode != "memory" and self.jobs > 1 and importlib.util.find_spec("xdist"):
            command += ["-n", str(2 * self.jobs)]
        return command

    def _note(self, row: Row, **values: Any) -> None:
        with self.results.open("a") as file:
            print(json.dumps({"row": row.name, **values}), file=file)

    def latest(self) -> dict[str, dict[str, Any]]:
        rows: dict[str, dict[str, Any]] = {}
        for line in map(json.loads, self.results.read_text().splitlines()):
            name = line.pop("row")
            rows[name] = {"fault": "interrupted"} if line.get("started") else rows[name] | line
        return rows

    def report(self) -> str:
        rows = self.latest()
        timed = {name: values for name, values in sorted(rows.items()) if "rate" in values}
        cells = [["", *(heading for heading, _ in COLUMNS.values())]]
        for name, values in timed.items():
            cells.append([name, *(form.format(values[x]) if x in values else "" for x, (_, form) in COLUMNS.items())])
        lines = [*sorted({values["machine"] for values in timed.values()}), table(cells)]
        lines += [f"{name}: {values['outcome']}" for name, values in rows.items() if "outcome" in values]
        lines += [f"{name}: {values['fault']}" for name, values in rows.items() if values["fault"]]
        return "\n".join(lines)


def _run(command: list[str], log: Path, seconds: float) -> str | None:
    """Return what went wrong, if anything. Whatever the command started ends with it."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])])}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, env=environment, start_new_session=True)
    try:
        status = process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s. See {log}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return f"failed ({last_line[:200]}). See {log}" if status else None


def _test_counts(log: Path) -> str:
    """Count from the lines of single tests, since a run that was stopped has no summary."""
    lines = log.read_text(errors="replace").partition("short test summary")[0]
    words = re.findall(r"\b(PASSED|FAILED|ERROR|SKIPPED) ", lines)
    return ", ".join(f"{words.count(word)} {word.lower()}" for word in sorted(set(words))) or "no test finished"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"parts ({', '.join(PARTS)}), or rows such as v3-bf16-compiled")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="the folder of the results and the logs")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the script at tiny sizes")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="the time limit of each part")
    arguments = parser.parse_args()
    rows = {row.name: row for part in PARTS.values() for row in part}
    names = arguments.names or list(PARTS)
    if unknown := [name for name in names if name not in PARTS and name not in rows]:
        parser.error(f"there is no '{unknown[0]}'. The parts: {', '.join(PARTS)}. The rows: {', '.join(rows)}.")
    probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    if arguments.device == "cuda" and subprocess.run(probe).returncode:
        print("Skipped: torch sees no GPU. --device cpu tries the script at tiny sizes.")
        return

    arguments.out.mkdir(parents=True, exist_ok=True)
    session = Session(arguments.out.resolve(), arguments.device)
    parts = [PARTS[name] for name in names if name in PARTS]
    if single := [rows[name] for name in names if name in rows]:
        parts.append(single)
    for part in parts:
        session.run_part(part, arguments.seconds)
        (session.folder / "table.txt").write_text(session.report() + "\n")
    print(session.report())
    sys.exit(any(session.latest()[row.name]["fault"] for part in parts for row in part))


if __name__ == "__main__":
    main()
