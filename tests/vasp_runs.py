"""Generated VASP runs: the parts of OUTCAR and vasprun.xml that hold structures and labels."""

from itertools import groupby

import ase.io
from ase.units import GPa


def _rows(array, before="", after=""):
    return "".join(f"{before}{' '.join(f'{value:14.8f}' for value in row)}{after}\n" for row in array)


def _kilobar(atoms):
    return -10 * atoms.get_stress(voigt=False) / GPa


def outcar_header(atoms, settings=""):
    kinds = [(symbol, len(list(each))) for symbol, each in groupby(atoms.symbols)]
    text = " vasp.6.4.1 (generated)\n\n executed on a test\n"
    text += 2 * "".join(f" POTCAR:    PAW_PBE {symbol} 01Jan2000\n" for symbol, _ in kinds)
    text += f"   ions per type = {' '.join(str(count) for _, count in kinds)}\n"
    return text + "   NELM   =     60;   NELMIN=  2\n" + settings


def outcar_step(atoms, number=1, energy_first=False):
    """VASP 4 and the first versions of 5 print the energy first."""
    energy = atoms.get_potential_energy()
    iterations = f"---- Iteration {number}( 1) ----\n" * atoms.info.get("electronic_steps", 2)
    forces = _rows([_kilobar(atoms).ravel()[[0, 4, 8, 1, 5, 2]]], "  in kB ")
    forces += "      direct lattice vectors\n" + _rows(atoms.cell, after=" 0 0 0")
    forces += " POSITION                                       TOTAL-FORCE (eV/Angst)\n ----\n"
    forces += _rows([*position, *force] for position, force in zip(atoms.positions, atoms.get_forces(), strict=True))
    energies = f"  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n  ----\n  free  energy   TOTEN  = {energy:.8f} eV\n\n"
    energies += f"  energy  without entropy= {energy:.8f}  energy(sigma->0) = {energy:.8f}\n\n"
    return iterations + (energies + forces if energy_first else forces + energies)


def outcar(frames, settings="", energy_first=False):
    steps = "".join(outcar_step(atoms, number, energy_first) for number, atoms in enumerate(frames, start=1))
    return outcar_header(frames[0], settings) + steps + " General timing and accounting informations for this job:\n"


def _varray(name, array):
    return f'<varray name="{name}">\n{_rows(array, "<v>", "</v>")}</varray>\n'


def _structure(atoms, name=""):
    basis, positions = _varray("basis", atoms.cell), _varray("positions", atoms.get_scaled_positions(wrap=False))
    return f'<structure name="{name}">\n<crystal>\n{basis}</crystal>\n{positions}</structure>\n'


def vasprun(frames, **parameters):
    text = '<?xml version="1.0" encoding="ISO-8859-1"?>\n<modeling>\n'
    text += f"<kpoints>\n{_varray('kpointlist', [[0, 0, 0]])}{_varray('weights', [[1]])}</kpoints>\n"
    stated = "".join(f'<i name="{name}"> {value}</i>' for name, value in ({"NELM": 60} | parameters).items())
    text += f"<parameters>{stated}</parameters>\n"
    rows = "".join(f"<rc><c>{symbol}</c></rc>\n" for symbol in frames[0].symbols)
    text += (
        f'<atominfo><array name="atoms"><set>\n{rows}</set></array></atominfo>\n{_structure(frames[0], "initialpos")}'
    )
    for atoms in frames:
        values = "".join(
            f'<i name="{n}">{atoms.get_potential_energy():.8f}</i>\n' for n in ("e_fr_energy", "e_0_energy")
        )
        text += "<calculation>\n" + f"<scstep><energy>\n{values}</energy></scstep>\n" * atoms.info.get(
            "electronic_steps", 1
        )
        text += _structure(atoms)
        text += _varray("forces", atoms.get_forces()) + _varray("stress", _kilobar(atoms))
        text += f"<energy>\n{values}</energy>\n</calculation>\n"
    return text + "</modeling>\n"


def write_run(folder, frames, outputs=("OUTCAR", "vasprun.xml")):
    """Write the outputs, and the other files that a run leaves."""
    folder.mkdir(parents=True)
    for name in outputs:
        (folder / name).write_text(outcar(frames) if name == "OUTCAR" else vasprun(frames))
    ase.io.write(folder / "POSCAR", frames[0])
    ase.io.write(folder / "CONTCAR", frames[-1])
    ase.io.write(folder / "XDATCAR", frames)
    for name, content in {"INCAR": b"NSW = 9\n", "WAVECAR": b"\xff\x00", "CHGCAR": b"", "slurm-1.out": b"ok"}.items():
        (folder / name).write_bytes(content)
