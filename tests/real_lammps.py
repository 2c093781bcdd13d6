"""Running the `lmp` program that `make lammps` installs."""

import os
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from harness import ROOT

PROGRAMS = ROOT / ".lammps/bin"
needs_lammps = pytest.mark.skipif(not (PROGRAMS / "lmp").exists(), reason="`make lammps` has not installed LAMMPS")
BAR = 1.6021765e6  # LAMMPS's own value of 1 eV/Å³

REPORT = """
compute energy all pe/atom
compute virial all stress/atom NULL virial
compute pressure all pressure NULL virial
thermo_style custom step pe c_pressure[*]
dump out all custom 1000000 atoms.dump id fx fy fz c_energy c_virial[*]
dump_modify out sort id format float %.17g
run 0
print "$(pe:%.17g) $(c_pressure[1]:%.17g) $(c_pressure[2]:%.17g) $(c_pressure[3]:%.17g) &
$(c_pressure[4]:%.17g) $(c_pressure[5]:%.17g) $(c_pressure[6]:%.17g)" file totals.txt
undump out
"""


def lmp(folder, *words, ranks=1, in_venv=False):
    """Unless `in_venv`, nothing of the tests' own Python is passed on, so the exported file must find nnet itself."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OMP_NUM_THREADS")}
    first = Path(sys.executable).parent if in_venv else PROGRAMS
    environment |= {"PATH": f"{first}{os.pathsep}{os.environ['PATH']}"} | ({"PYTHONPATH": str(ROOT)} if in_venv else {})
    launcher = [
        PROGRAMS / "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "btl",
        "self,sm",
        "--timeout",
        400,
        "-np",
        ranks,
    ]
    command = map(str, [*(launcher if ranks > 1 else []), PROGRAMS / "lmp", *words])
    return subprocess.run(
        list(command),
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=420,
    )


def run_script(folder, script, ranks=1, in_venv=False):
    (folder / "in.test").write_text(script)
    return lmp(folder, "-in", "in.test", "-echo", "none", ranks=ranks, in_venv=in_venv)


def reading(folder, atoms, name="structure.data"):
    """Return the lines that read a structure. Its cell must be lower triangular, as LAMMPS's is."""
    ase.io.write(folder / name, atoms, format="lammps-data", masses=True)
    boundary = " ".join("p" if periodic else "f" for periodic in atoms.pbc)
    return f"units metal\nboundary {boundary}\nread_data {name}\n"


def reported(folder, atoms):
    """Return what `REPORT` wrote, in ASE's names and units."""
    energy, *pressure = np.loadtxt(folder / "totals.txt")
    table = np.loadtxt(folder / "atoms.dump", skiprows=9, ndmin=2)
    voigt = [0, 1, 2, 5, 4, 3]
    results = {"energy": energy, "forces": table[:, 1:4], "energies": table[:, 4]}
    if atoms.pbc.all():
        results["stress"] = -np.array(pressure)[voigt] / BAR
        results["stresses"] = table[:, 5:][:, voigt] / BAR / atoms.get_volume()
    return results
