"""ORCA's outputs. All files here are generated look-alikes."""

import ase.io
import numpy as np
import pytest
from ase.units import Bohr, Hartree
from mutations import assert_no_silent_change

import nnet
from nnet.datasets import Structures
from nnet.datasets.atoms.discovery import find_files, open_files
from nnet.datasets.atoms.labels import LabelKeys

POSITIONS = np.random.default_rng(0).uniform(-2, 2, (3, 3, 3)).round(6)
GRADIENTS = np.random.default_rng(1).uniform(-0.1, 0.1, (3, 3, 3)).round(8)
ENERGIES = [-76.301234567891, -76.312345678912, -76.323456789123]
END = "                             ****ORCA TERMINATED NORMALLY****\n"
RELAX = "                         ORCA GEOMETRY RELAXATION STEP\n"


def columns(values, decimals):
    return "".join(f"{value:15.{decimals}f}" for value in values)


def start(*input_lines):
    echo = "".join(f"|{n:3}> {line}\n" for n, line in enumerate([*input_lines, "****END OF INPUT****"], 1))
    return f"\n      * O   R   C   A *\nNAME = job.inp\n{echo}"


def geometry(step, labels="OHH", charges=(8, 1, 1)):
    text = "CARTESIAN COORDINATES (ANGSTROEM)\n-----\n"
    text += "".join(f"  {label}{columns(xyz, 6)}\n" for label, xyz in zip(labels, POSITIONS[step], strict=True))
    text += "\n-----\nCARTESIAN COORDINATES (A.U.)\n-----\n  NO LB      ZA    FRAG     MASS    X    Y    Z\n"
    for atom, label in enumerate(labels):
        text += f"   {atom} {label}  {charges[atom]:.4f}  0  1.008{columns(POSITIONS[step, atom] / Bohr, 6)}\n"
    text += "\nNumber of atoms                             ...      3\n"
    return (
        text + " Total Charge           Charge          ....    1\n Multiplicity           Mult            ....    2\n"
    )


def energy(step, remark=""):
    return f"Total Energy       :  -75.9 Eh\nFINAL SINGLE POINT ENERGY      {ENERGIES[step]:.12f}{remark}\n"


def gradient(step, heading="CARTESIAN GRADIENT\n-----\n\n"):
    rows = (f"   {atom + 1}   {'OHH'[atom]}   :{columns(GRADIENTS[step, atom], 9)}\n" for atom in range(3))
    return heading + "".join(rows) + "\n"


def mp2_gradient(step):
    return "The final MP2 gradient\n" + "".join(f"  {i}:{columns(GRADIENTS[step, i], 8)}\n" for i in range(3)) + "\n"


def engrad(step, gradient_step):
    text = f"#\n# Number of atoms\n#\n 3\n#\n# The current total energy in Eh\n#\n {ENERGIES[step]:.12f}\n#\n"
    text += "".join(f"{value:21.12f}\n" for value in GRADIENTS[gradient_step].ravel())
    return text + "#\n" + "".join(f" {z}{columns(POSITIONS[step, i] / Bohr, 7)}\n" for i, z in enumerate([8, 1, 1]))


OPTIMISATION = start("! Opt") + "".join(geometry(i) + energy(i) + gradient(i) + RELAX for i in range(2))
OPTIMISATION += geometry(2) + energy(2) + END


def read(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_dot_", ".")).write_text(text)
    return [reader[i] for reader in open_files(find_files(folder), LabelKeys()) for i in range(len(reader))]


def assert_is_step(frame, step, has_forces=True):
    assert frame.energy == ENERGIES[step] * Hartree and not frame.pbc.any()
    np.testing.assert_allclose(frame.positions, POSITIONS[step], atol=1e-6)
    if has_forces:
        np.testing.assert_allclose(frame.forces, -GRADIENTS[step] * Hartree / Bohr, rtol=1e-6)
    else:
        assert frame.forces is None


def test_an_optimisation_counts_once_and_has_the_bits_that_ase_gives(tmp_path, messages):
    xyz = "1\nCoordinates from ORCA-job job\nH 0 0 0\n"
    frames = read(tmp_path, run_dot_log=OPTIMISATION, job_dot_engrad=engrad(2, 1), job_dot_xyz=xyz, job_trj_dot_xyz=xyz)
    assert len(frames) == 3 and not messages.warnings
    assert_is_step(frames[2], 2, has_forces=False)
    for frame, atoms in zip(frames[:2], ase.io.read(tmp_path / "run.log", ":2", "orca-output"), strict=True):
        assert (frame.energy, frame.charge, frame.spin) == (atoms.get_potential_energy(), 1, 2)
        assert np.array_equal(frame.forces, atoms.get_forces().astype(np.float32))
        assert np.array_equal(frame.positions, atoms.positions)


def test_each_point_of_a_scan_is_a_frame(tmp_path):
    frames = read(tmp_path, job_dot_out=start() + "".join(geometry(i) + energy(i) for i in range(3)) + END)
    assert [frame.energy for frame in frames] == [each * Hartree for each in ENERGIES]


@pytest.mark.parametrize(
    "results",
    [
        mp2_gradient(0) + energy(0),
        energy(0) + gradient(0, "CARTESIAN GRADIENT (NUMERICAL)\n-----\n"),
        energy(0)
        + gradient(0, "CARTESIAN GRADIENT\n-----\n\nWARNING: THERE ARE 5 CONSTRAINED CARTESIAN COORDINATES\n"),
    ],
    ids=["MP2", "numerical", "constrained"],
)
def test_each_layout_of_the_gradient_is_read(tmp_path, results):
    [frame] = read(tmp_path, job_dot_out=start() + geometry(0) + results + END)
    assert_is_step(frame, 0)


@pytest.mark.parametrize(
    "output", ["", geometry(0) + energy(0), energy(0)], ids=["alone", "no gradient", "no geometry"]
)
def test_an_engrad_file_gives_what_the_output_lacks(tmp_path, output):
    outputs = {"job_dot_out": start() + output + END} if output else {}
    [frame] = read(tmp_path, job_dot_engrad=engrad(0, 0), **outputs)
    assert_is_step(frame, 0)


def test_a_single_point_with_miniprint_takes_the_geometry_of_its_input(tmp_path):
    rows = [label + columns(xyz, 6) for label, xyz in zip("OHH", POSITIONS[0], strict=True)]
    [frame] = read(tmp_path, job_dot_out=start("! MiniPrint", "* xyz 0 1", *rows, "*") + energy(0) + END)
    assert_is_step(frame, 0, has_forces=False)
    with pytest.raises(nnet.UserError, match="geometry is not printed"):
        read(tmp_path, job_dot_out=start("! MiniPrint Bohrs", "* xyz 0 1", *rows, "*") + energy(0) + END)


def test_an_scf_that_did_not_converge_is_marked_or_left_out(tmp_path, messages):
    remark = "   (SCF not fully converged!)"
    text = geometry(0) + energy(0, remark) + gradient(0) + geometry(1) + energy(1) + geometry(2) + energy(2, remark)
    assert [frame.unconverged for frame in read(tmp_path, job_dot_out=start() + text + END)] == [True, False]
    assert "SCF did not converge" in messages.text


def test_a_cut_run_gives_its_whole_frames(tmp_path, messages):
    assert len(read(tmp_path, job_dot_out=OPTIMISATION[: OPTIMISATION.index(gradient(1)) + 90])) == 1
    assert "did not finish; it has 1 complete frame" in messages.text


def test_dummy_atoms_are_no_atoms(tmp_path):
    [frame] = read(tmp_path, job_dot_out=start() + geometry(0, "O-H", (8, 0, 1)) + energy(0) + END)
    assert frame.numbers.tolist() == [8, 1] and np.array_equal(frame.positions, POSITIONS[0, ::2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (geometry(0, charges=(8, 1, 0)) + energy(0), "ghost atoms"),
        (geometry(0) + energy(0) + "FINAL SINGLE POINT ENERGY (QM/QM2)  -216.4\n", "QM/MM"),
    ],
    ids=["ghosts", "QM/MM"],
)
def test_what_is_no_plain_molecule_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(nnet.UserError, match=cause):
        read(tmp_path, job_dot_out=start() + text + END)


def test_the_guess_for_an_atom_with_an_ecp_is_no_data(tmp_path):
    assert (
        len(read(tmp_path, job_dot_out=OPTIMISATION, job_atom46_dot_out=start() + geometry(0) + energy(0) + END)) == 3
    )


@pytest.mark.parametrize(
    ("name", "text"), [("job.out", OPTIMISATION), ("job.engrad", engrad(0, 0))], ids=["out", "engrad"]
)
def test_damage_changes_nothing_in_silence(tmp_path, messages, name, text):
    (tmp_path / name).write_text(text)
    assert len(Structures(tmp_path / name))
    assert_no_silent_change(tmp_path / name, tmp_path, messages)
