"""ABACUS's logs. All files here are generated look-alikes."""

import numpy as np
import pytest
from ase.units import Bohr, GPa
from mutations import assert_no_silent_change

import nnet
from nnet.datasets.atoms.discovery import find_files, open_files
from nnet.datasets.atoms.labels import LabelKeys

draw = np.random.default_rng(0)
SCALE = 10.2  # Bohr
CELLS = (np.eye(3) + draw.uniform(-0.1, 0.1, (3, 3, 3))).round(6)
FRACTIONS = draw.uniform(0, 1, (3, 2, 3)).round(10)
FORCES = draw.uniform(-1, 1, (3, 2, 3)).round(10)
PRESSURES = np.array([each + each.T for each in draw.uniform(-20, 20, (3, 3, 3)).round(6)])  # kbar
ENERGIES = [-196.81670982, -196.92345678, -197.03456789]
LABELS = ("Fe1", "O")
START = " ABACUS\n READING GENERAL INFORMATION\n lattice constant (Bohr) = 10.2\n TOTAL ATOM NUMBER = 2\n"
END = " Finish Time  : Fri May  7 16:19:08 2021\n"
STRU = "ATOMIC_POSITIONS\nDirect\nFe1\n0.0\n1\n0 0 0 m 0 0 0 mag 2\nO\n0.0\n1\n0.5 0.5 0.5 1 1 0\n"


def rows(values, labels=("", "", "")):
    return "".join(f" {labels[i]} " + " ".join(f"{x:+.12f}" for x in row) + "\n" for i, row in enumerate(values))


def cell(step):
    reciprocal = (
        f" Reciprocal vectors: (Cartesian coordinate: in unit of 2 pi/a_0)\n{rows(np.linalg.inv(CELLS[step]).T)}"
    )
    return f" Lattice vectors: (Cartesian coordinate: in unit of a_0)\n{rows(CELLS[step])}{reciprocal}"


def positions(step, version="LTS"):
    names = " atom   x   y   z   mag\n"
    if version == "2":
        cartesian = rows(FRACTIONS[step] @ CELLS[step], [f"tauc_{label}1" for label in LABELS])
        return f" CARTESIAN COORDINATES ( UNIT = 10.2 Bohr ).\n{names}{cartesian}\n"
    labels = LABELS if version == "latest" else [f"taud_{label}1" for label in LABELS]
    return f"DIRECT COORDINATES\n{names}{rows(FRACTIONS[step], labels)}\nK-POINTS DIRECT COORDINATES\n"


def scf(step, version="LTS", converged=True):
    text = f" E_KohnSham  -14.4  {ENERGIES[step]}\n"
    forces = rows(FORCES[step], [f"{label}1" for label in LABELS])
    if version == "latest":
        text += (
            f" #SCF IS CONVERGED#\n #TOTAL ENERGY# {ENERGIES[step]} eV\n"
            if converged
            else " !!SCF IS NOT CONVERGED!!\n"
        )
        text += f" #TOTAL-FORCE (eV/Angstrom)#\n ---\n Atoms Force_x Force_y Force_z\n ---\n{forces} ---\n"
        return text + f" #TOTAL-STRESS (kbar)#\n ---\n Stress_x Stress_y Stress_z\n ---\n{rows(PRESSURES[step])} ---\n"
    text += f" final etot is {ENERGIES[step]} eV\n" if converged else " !! convergence has not been achieved @_@\n"
    rule = "\n ><><><><\n\n" if version == "2" else "------\n"
    return (
        text + f" TOTAL-FORCE (eV/Angstrom)\n{rule}{forces}{rule} TOTAL-STRESS (KBAR)\n{rule}{rows(PRESSURES[step])}\n"
    )


def relaxation(version="LTS"):
    return START + "".join(positions(i, version) + cell(i) + scf(i, version) for i in range(3)) + END


def dynamics(steps=range(3)):
    return START + positions(0) + cell(0) + "".join(f" STEP OF MOLECULAR DYNAMICS : {i}\n{scf(i)}" for i in steps) + END


def dumped(step, number=None, version="LTS"):
    xyz = FRACTIONS[step] @ CELLS[step]
    text = f"MDSTEP:  {step if number is None else number}\n"
    text += f"LATTICE_CONSTANT: {SCALE}\n" if version == "2" else f"LATTICE_CONSTANT: {SCALE * Bohr:.12f} Angstrom\n"
    text += f"LATTICE_VECTORS\n{rows(CELLS[step])}VIRIAL (kbar)\n{rows(PRESSURES[step])}"
    text += f"INDEX    LABEL    {'POSITIONS' if version == '2' else 'POSITION (Angstrom)'}    FORCE (eV/Angstrom)\n"
    values = np.hstack([xyz if version == "2" else xyz * SCALE * Bohr, FORCES[step]])
    return text + rows(values, [f"{i} {label}" for i, label in enumerate(LABELS)]) + "\n\n"


def write(folder, calculation, log, dump=None):
    out = folder / "OUT.ABACUS"
    out.mkdir(parents=True, exist_ok=True)
    (out / f"running_{calculation}.log").write_text(log)
    if dump:
        (out / "MD_dump").write_text(dump)
    return folder


def read(path):
    return [reader[i] for reader in open_files(find_files(path), LabelKeys()) for i in range(len(reader))]


def assert_are_steps(frames, steps):
    for frame, step in zip(frames, steps, strict=True):
        assert frame.energy == ENERGIES[step] and frame.pbc.all() and frame.numbers.tolist() == [26, 8]
        np.testing.assert_allclose(frame.cell, CELLS[step] * SCALE * Bohr, atol=1e-9)
        np.testing.assert_allclose(frame.positions, FRACTIONS[step] @ frame.cell, atol=1e-9)
        np.testing.assert_allclose(frame.forces, FORCES[step], rtol=1e-6)
        np.testing.assert_allclose(frame.stress, -0.1 * GPa * PRESSURES[step].ravel()[[0, 4, 8, 5, 2, 1]], rtol=1e-6)


@pytest.mark.parametrize("version", ["2", "LTS", "latest"])
def test_each_step_of_a_relaxation_has_its_own_cell_and_labels(tmp_path, messages, version):
    (tmp_path / "STRU").write_text(STRU)
    frames = read(write(tmp_path, "cell-relax", relaxation(version)))
    assert_are_steps(frames, range(3))
    assert frames[0].fixed.tolist() == [True, False] and not messages.warnings


def test_atoms_move_with_the_cell_where_only_that_is_printed(tmp_path):
    frames = read(write(tmp_path, "cell-relax", START + positions(0, "2") + cell(0) + scf(0) + cell(1) + scf(1) + END))
    np.testing.assert_allclose(frames[1].positions, FRACTIONS[0] @ CELLS[1] * SCALE * Bohr, atol=1e-9)


def test_the_last_scf_before_the_forces_gives_the_energy(tmp_path):
    log = START + positions(0) + cell(0) + " final etot is -190.0 eV\n" + scf(0) + END
    assert_are_steps(read(write(tmp_path, "scf", log)), [0])


@pytest.mark.parametrize("version", ["LTS", "latest"])
def test_an_scf_that_did_not_converge_is_marked(tmp_path, version):
    log = START + "".join(positions(i) + cell(i) + scf(i, version, converged=i != 1) for i in range(3)) + END
    frames = read(write(tmp_path, "relax", log))
    assert_are_steps(frames, range(3))
    assert [frame.unconverged for frame in frames] == [False, True, False]


@pytest.mark.parametrize("version", ["2", "LTS"])
@pytest.mark.parametrize("name", ["", "OUT.ABACUS/MD_dump", "OUT.ABACUS/running_md.log"])
def test_dynamics_takes_the_steps_that_were_dumped(tmp_path, messages, version, name):
    write(tmp_path, "md", dynamics(), dumped(0, version=version) + dumped(2, version=version))
    assert_are_steps(read(tmp_path / name), [0, 2])
    assert not messages.warnings


def test_a_glob_of_dumps_finds_their_calculations(tmp_path):
    write(tmp_path, "md", dynamics(), dumped(0) + dumped(2))
    assert_are_steps(read(tmp_path / "**/MD_dump"), [0, 2])


def test_early_versions_number_a_step_after_it(tmp_path):
    number = " STEP OF MOLECULAR DYNAMICS : {}\n".format
    log = START + positions(0) + cell(0) + scf(0) + number(0) + scf(1) + scf(2) + number(2) + END
    assert_are_steps(read(write(tmp_path, "md", log, dumped(0) + dumped(2))), [0, 2])


def test_a_restart_pairs_no_energy_with_a_geometry_of_the_earlier_run(tmp_path, messages):
    dump = dumped(0) + dumped(2, number=1) + dumped(1) + dumped(2)
    assert_are_steps(read(write(tmp_path, "md", dynamics([1, 2]), dump)), [1, 2])
    assert "whose energy is not in the log" in messages.text


def test_dynamics_without_its_dump_says_so(tmp_path, messages):
    assert_are_steps(read(write(tmp_path, "md", dynamics())), [0])
    assert "Keep MD_dump beside the log" in messages.text


def test_a_cut_run_gives_its_whole_frames(tmp_path, messages):
    assert_are_steps(read(write(tmp_path, "relax", relaxation()[:-150])), [0, 1])
    assert "did not finish; it has 2 complete frames" in messages.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (" NONSELF-CONSISTENT\n", "no self-consistent energy"),
        (" The esolver type has been set to : dp\n", "fitted potential"),
    ],
)
def test_bands_and_predictions_are_no_labels(tmp_path, line, cause):
    with pytest.raises(nnet.UserError, match=cause):
        read(write(tmp_path, "scf", START + positions(0) + cell(0) + line + scf(0) + END))


@pytest.mark.parametrize("file", ["running_cell-relax.log", "running_md.log", "MD_dump"])
def test_damage_changes_nothing_in_silence(tmp_path, messages, file):
    if "relax" in file:
        source = write(tmp_path / "run", "cell-relax", relaxation())
    else:
        source = write(tmp_path / "run", "md", dynamics(), "".join(map(dumped, range(3))))
    assert_no_silent_change(source, tmp_path, messages, file=f"OUT.ABACUS/{file}")
