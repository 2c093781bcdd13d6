"""The process in which a teacher works. It is a script that needs only ASE, so any environment can run it.

It sends ("ready", "") whenever it can take a frame, ("failed", cause) for a frame that has no label, and
("broken", cause) if there is no calculator.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

SECONDS_TO_END = 2.0  # between SIGTERM, which mpirun passes on, and SIGKILL
UNMOVED = 1e-3  # Å


def _named(name: str) -> Any:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        return pkgutil.resolve_name(name)
    # Not by its own name, since a mace.py may import mace.
    spec: Any = importlib.util.spec_from_file_location("nnet_teacher", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(file))
    spec.loader.exec_module(module)
    return getattr(module, attribute)


def build_calculator(source: str | bytes) -> Any:
    """`source` is a name or a pickle, of a calculator or of something that returns one when called."""
    found = pickle.loads(source) if isinstance(source, bytes) else _named(source)
    is_calculator = hasattr(found, "get_forces") and not isinstance(found, type)
    calculator = found() if callable(found) and not is_calculator else found
    if not hasattr(calculator, "get_forces"):
        raise TypeError(f"it gives a {type(calculator).__name__}, which is no ASE calculator")
    return calculator


def calculate(calculator: Any, frame: Any) -> dict[str, Any]:
    """Ask for the stress first. A DFT code that was first asked for less would run a second time."""
    import numpy as np
    from ase.calculators.calculator import PropertyNotImplementedError
    from ase.geometry import find_mic

    atoms = frame.copy()
    atoms.calc = calculator
    results = {}
    if atoms.pbc.all() and "stress" in getattr(calculator, "implemented_properties", ["stress"]):
        with suppress(PropertyNotImplementedError):
            results["stress"] = atoms.get_stress()
    results["forces"] = atoms.get_forces()
    free_energy = getattr(calculator, "results", {}).get("free_energy")  # with smearing, forces are its gradient
    results["energy"] = float(atoms.get_potential_energy() if free_energy is None else free_energy)
    if not _has_converged(calculator):
        raise RuntimeError("the electronic steps did not converge")
    moves, _ = find_mic(atoms.positions - frame.positions, frame.cell, frame.pbc)
    is_same_cell = np.allclose(atoms.cell[frame.pbc], frame.cell[frame.pbc], atol=UNMOVED)
    if np.ptp(moves, axis=0).max() > UNMOVED or not is_same_cell:
        raise RuntimeError("the teacher moved the atoms. Make it a single point, as with VASP's nsw=0")
    return results


def _has_converged(calculator: Any) -> bool:
    """Also ask the calculators inside ASE's SumCalculator and DFTD3."""
    inner = [*getattr(getattr(calculator, "mixer", None), "calcs", ()), getattr(calculator, "dft", None)]
    return getattr(calculator, "converged", None) is not False and all(
        _has_converged(each) for each in inner if each is not None
    )


def save_label(atoms: Any, results: dict[str, Any], path: Path) -> None:
    """Write the file whole or not at all."""
    import ase.io
    import numpy as np
    from ase.calculators.singlepoint import SinglePointCalculator

    for name, value in results.items():
        if not np.isfinite(value).all():
            raise ValueError(f"the result for the {name} is not finite")
    atoms.calc = SinglePointCalculator(atoms, **results)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with partial.open("w") as file:
        ase.io.write(file, atoms, format="extxyz", parallel=False)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _label(calculator: Any, frame: str, label: str, folder: str) -> None:
    import ase.io

    atoms = ase.io.read(frame, format="extxyz", do_not_split_by_at_sign=True, parallel=False)
    atoms.set_constraint()
    if os.path.isabs(getattr(calculator, "directory", "")):
        calculator.directory = type(calculator.directory)(folder)
    home = os.getcwd()
    os.chdir(folder)  # also for calculators inside another, whose files would otherwise be those of another frame
    try:
        started = time.monotonic()
        results = calculate(calculator, atoms)
        atoms.info["seconds"] = round(time.monotonic() - started, 3)
    finally:
        os.chdir(home)
    save_label(atoms, results, Path(label))


def _listen(parent: Connection, requests: queue.Queue[Any]) -> None:
    """When the parent is gone, end with all that the teacher started."""
    with suppress(EOFError, OSError):
        while True:
            requests.put(parent.recv())
    os.killpg(0, signal.SIGTERM)
    time.sleep(SECONDS_TO_END)
    os.killpg(0, signal.SIGKILL)


def _cause(error: Exception) -> str:
    traceback.print_exc()
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def main() -> None:
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(parent, requests), daemon=True).start()
    source, folders = requests.get()
    sys.path[:] = [*sys.path[1:], *folders]  # the first is this script's folder
    calculator = None
    while True:
        try:
            calculator = build_calculator(source) if calculator is None else calculator
        except Exception as error:
            parent.send(("broken", _cause(error)))
            return
        parent.send(("ready", ""))
        try:
            _label(calculator, *requests.get())
        except Exception as error:
            parent.send(("failed", _cause(error)))
            calculator = None  # its state is in doubt


if __name__ == "__main__":
    main()
