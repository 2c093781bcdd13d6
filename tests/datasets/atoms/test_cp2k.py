"""CP2K's trajectories and outputs. All files here are generated look-alikes."""

from pathlib import Path

import numpy as np
import pytest
from ase.geometry import cell_to_cellpar, cellpar_to_cell
from ase.units import Bohr, GPa, Hartree
from mutations import assert_no_silent_change

import nnet
from nnet.datasets.atoms.discovery import find_files, open_files
from nnet.datasets.atoms.labels import LabelKeys

draw = np.random.default_rng(0)
CELL = cellpar_to_cell([4.123457, 4.2, 4.3, 85, 95, 100])
POSITIONS = draw.uniform(0, 4, (4, 3, 3)).round(6)
FORCES = draw.uniform(-0.1, 0.1, (4, 3, 3)).round(8)
PRESSURES = np.array([each + each.T for each in draw.uniform(-2, 2, (4, 3, 3)).round(6)])  # GPa
ENERGIES = [-17.083634827820458, -17.104679514640644, -17.117613360569006, -17.128923888567673]
END = "  **** **** ******  **  PROGRAM ENDED AT                 2025-01-15 10:30:05.000\n"
INPUT = """@SET C 4.3
&GLOBAL
  PROJECT w ! the name
  RUN_TYPE MD
&END
&MOTION
  {}
&END MOTION
&FORCE_EVAL
  &SUBSYS
    &CELL
      ABC [nm] 0.4123457 [angstrom] 4.2 ${{C}}
      ALPHA_BETA_GAMMA 85 95 100
      PERIODIC XY
    &END CELL
  &END SUBSYS
&END FORCE_EVAL
"""


def columns(values, decimals=10):
    return "".join(f"{value:20.{decimals}f}" for value in np.ravel(values))


def xyz(values, steps, numbers=None, md=True):
    text = ""
    for step, number in zip(steps, numbers or steps, strict=True):
        text += f"  3\n i = {number:8}, {'time =  0.500, ' * md}E = {ENERGIES[step]:20.10f}\n"
        text += "".join(f"  {symbol}{columns(row)}\n" for symbol, row in zip("OHH", values[step], strict=True))
    return text


def cells(by_step):
    return "#  Step  Time [fs]  Ax [Angstrom]\n" + "".join(f" {i} 0.000{columns(cell)} 72.8\n" for i, cell in by_step)


def stresses(steps):
    return "#  Step  Time [fs]  xx [bar]\n" + "".join(f" {i} 0.000{columns(PRESSURES[i] * 1e4)}\n" for i in steps)


def start(run_type, ensemble=None, periodic="XYZ"):
    text = f" CP2K| version string:  CP2K version 2024.2\n GLOBAL| Project name  w\n GLOBAL| Run type  {run_type}\n"
    parameters = cell_to_cellpar(CELL)
    for i, axis in enumerate("abc"):
        text += f" CELL| Vector {axis} [angstrom]:{columns(CELL[i], 3)}   |{axis}| = {parameters[i]:.6f}\n"
    text += "".join(f" CELL| Angle (b,c), alpha [degree]:  {angle:.6f}\n" for angle in parameters[3:])
    text += " DFT| Multiplicity   2\n DFT| Charge   1\n       - Atoms:   3\n"
    text += " MODULE QUICKSTEP: ATOMIC COORDINATES IN ANGSTROM\n\n   Atom Kind Element  X  Y  Z  Z(eff)  Mass\n"
    text += "".join(f"  {i + 1}  1 {'OHH'[i]}  1{columns(POSITIONS[0, i], 6)}  1.0000  1.0079\n" for i in range(3))
    return text + f"\n POISSON| Periodicity  {periodic}\n" + f" MD_PAR| Ensemble type  {ensemble}\n" * bool(ensemble)


def evaluation(step, version=2024, converged=True):
    text = (
        "  *** SCF run converged in 8 steps ***\n"
        if converged
        else " *** WARNING in qs_scf.F:603 :: SCF run NOT converged ***\n"
    )
    unit = {7: "(a.u.):", 2024: "[a.u.]:", 2025: "[hartree]"}[version]
    text += f" ENERGY| Total FORCE_EVAL ( QS ) energy {unit}   {ENERGIES[step]:.15f}\n"
    if version == 2025:
        text += " FORCES| Atomic forces [hartree/bohr]\n FORCES|   Atom  x  y  z  |f|\n"
        text += "".join(f" FORCES|  {i + 1}{columns(FORCES[step, i])}  1.0E-01\n" for i in range(3))
    else:
        text += " ATOMIC FORCES in [a.u.]\n\n # Atom   Kind   Element  X  Y  Z\n"
        text += "".join(f"  {i + 1}  1  {'OHH'[i]}{columns(FORCES[step, i], 8)}\n" for i in range(3))
    if version == 7:
        text += "\n STRESS TENSOR [GPa]\n\n   X   Y   Z\n"
        return text + "".join(f"  {'XYZ'[i]}{columns(PRESSURES[step, i], 8)}\n" for i in range(3))
    unit, size = ("bar", 1e4) if version == 2025 else ("GPa", 1)
    text += f"\n STRESS| Analytical stress tensor [{unit}]\n STRESS|      x      y      z\n"
    return text + "".join(f" STRESS|  {'xyz'[i]}{columns(PRESSURES[step, i] * size)}\n" for i in range(3))


def write(folder, **files):
    names = {"pos": "w-pos-1.xyz", "frc": "w-frc-1.xyz", "vel": "w-vel-1.xyz", "cell": "w-1.cell"}
    names |= {"stress": "w-1.stress", "out": "run.log", "inp": "md.inp"}
    folder.mkdir(exist_ok=True)
    for kind, text in files.items():
        (folder / names[kind]).write_text(text)
    return folder


def read(path):
    return [reader[i] for reader in open_files(find_files(path), LabelKeys()) for i in range(len(reader))]


def assert_are_steps(frames, steps, has_stress=False):
    for frame, step in zip(frames, steps, strict=True):
        assert frame.energy == pytest.approx(ENERGIES[step] * Hartree, abs=1e-8)
        assert frame.numbers.tolist() == [8, 1, 1] and (frame.stress is not None) == has_stress
        np.testing.assert_allclose(frame.positions, POSITIONS[step], atol=1e-9)
        np.testing.assert_allclose(frame.forces, FORCES[step] * Hartree / Bohr, rtol=1e-6)
        if has_stress:
            np.testing.assert_allclose(frame.stress, -GPa * PRESSURES[step].ravel()[[0, 4, 8, 5, 2, 1]], rtol=1e-6)


STEPS = range(3)
TRAJECTORY = {"pos": xyz(POSITIONS, STEPS), "frc": xyz(FORCES, STEPS)}
OUTPUT = start("MD", "NVT") + "".join(map(evaluation, STEPS)) + END


@pytest.mark.parametrize("name", ["", "cu-pos-1.xyz", "cu-frc-1.xyz", "*-frc-1.xyz", "*.xyz"])
def test_positions_forces_and_cell_make_one_frame_whichever_is_named(name):
    [sample] = nnet.datasets.Structures(Path(__file__).parent / "cases/cp2k_md" / name)
    assert sample.energy.item() == pytest.approx(0.156397, abs=1e-6) and sample.pbc.all()
    np.testing.assert_allclose(sample.forces[0], [-0.044505, -0.347898, -0.552653], atol=1e-6)
    np.testing.assert_allclose(sample.pos[0], [0.310058, 0.289432, 0.351234], atol=1e-6)
    np.testing.assert_allclose(sample.cell.reshape(3, 3), 3.6 * np.eye(3), atol=1e-6)


@pytest.mark.parametrize("version", [7, 2024, 2025])
def test_a_single_point_is_read_in_each_print_format(tmp_path, version):
    frames = read(write(tmp_path, out=start("ENERGY_FORCE") + evaluation(0, version) + END))
    assert_are_steps(frames, [0], has_stress=True)
    assert (frames[0].charge, frames[0].spin) == (1, 2) and frames[0].pbc.all()
    np.testing.assert_allclose(frames[0].cell, CELL, atol=1e-6)


def test_a_single_points_forces_may_be_in_a_file_of_their_own(tmp_path, messages):
    energy, heading, rest = evaluation(0).partition(" ATOMIC FORCES")
    out = start("ENERGY_FORCE") + " CP2K| Input file name  md.inp\n" + energy + END
    printed = "&PRINT\n&FORCES\nFILENAME forces\n&END\n&END\n&SUBSYS"
    write(tmp_path, out=out, inp=INPUT.format("").replace("&SUBSYS", printed))
    table = "\n" + heading + rest.partition("\n STRESS")[0]
    (tmp_path / "w-forces-1_0.xyz").write_text(table)
    assert_are_steps(read(tmp_path), [0])
    assert not messages.warnings
    (tmp_path / "w-forces-1_0.xyz").write_text(table * 2)
    assert read(tmp_path)[0].forces is None and "several runs" in messages.text


def test_an_isolated_molecule_is_not_periodic(tmp_path):
    [frame] = read(write(tmp_path, out=start("ENERGY_FORCE", periodic="NONE") + evaluation(0) + END))
    assert not frame.pbc.any() and frame.stress is None


def test_a_calculation_counts_once_and_its_output_gives_what_the_trajectory_lacks(tmp_path, messages):
    out = start("MD", "NVT") + "".join(evaluation(step, converged=step != 1) for step in STEPS) + END
    frames = read(write(tmp_path, pos=TRAJECTORY["pos"], vel=xyz(FORCES, STEPS), out=out))
    assert_are_steps(frames, STEPS, has_stress=True)
    assert [frame.unconverged for frame in frames] == [False, True, False] and not messages.warnings
    np.testing.assert_allclose(frames[2].cell, CELL, atol=1e-6)


def test_the_output_of_dynamics_alone_points_to_the_trajectory(tmp_path, messages):
    assert_are_steps(read(write(tmp_path, out=OUTPUT)), [0], has_stress=True)
    assert "only the first geometry is read" in messages.text


def test_files_with_different_periods_are_matched_by_step(tmp_path, messages):
    files = {"pos": xyz(POSITIONS, range(4), md=False), "frc": xyz(FORCES, [0, 2], md=False)}
    frames = read(
        write(tmp_path, **files, cell=cells((i, CELL * (1 + i)) for i in range(4)), stress=stresses(range(4)))
    )
    assert_are_steps(frames, [0, 2], has_stress=True)
    np.testing.assert_allclose(frames[1].cell, 3 * CELL, atol=1e-9)
    assert "left out steps whose forces are not printed" in messages.text


@pytest.mark.parametrize(("numbers", "kept"), [([0, 1, 1, 2], [0, 2, 3]), ([0, 1, 0, 1], [0, 1, 2, 3])])
def test_a_restart_replaces_the_steps_it_repeats_but_a_new_run_does_not(tmp_path, numbers, kept):
    files = {"pos": xyz(POSITIONS, range(4), numbers), "frc": xyz(FORCES, range(4), numbers)}
    frames = read(write(tmp_path, **files, cell=cells((number, CELL * (1 + i)) for i, number in enumerate(numbers))))
    assert_are_steps(frames, kept)
    np.testing.assert_allclose([frame.cell for frame in frames], [CELL * (1 + i) for i in kept], atol=1e-9)


def test_the_stress_file_of_dynamics_is_no_label(tmp_path, messages):
    assert_are_steps(read(write(tmp_path, **TRAJECTORY, inp=INPUT.format(""), stress=stresses(STEPS))), STEPS)
    assert "kinetic pressure" in messages.text


def test_the_input_gives_the_cell_the_units_and_the_fixed_atoms(tmp_path):
    motion = "&CONSTRAINT\n&FIXED_ATOMS\nLIST 2..3\n&END\n&END\n&PRINT\n&TRAJECTORY\nUNIT bohr\n&END\n"
    motion += "&FORCES\nUNIT angstrom^-1*eV\n&END\n&END"
    files = {"pos": xyz(POSITIONS / Bohr, STEPS), "frc": xyz(FORCES * Hartree / Bohr, STEPS)}
    frames = read(write(tmp_path, **files, inp=INPUT.format(motion)))
    assert_are_steps(frames, STEPS)
    assert frames[0].pbc.tolist() == [True, True, False] and frames[0].fixed.tolist() == [False, True, True]
    np.testing.assert_allclose(frames[0].cell, CELL, atol=1e-9)


def test_a_flexible_cell_is_followed_from_its_lengths_and_angles(tmp_path):
    expected = [CELL]
    out = start("MD", "NPT_F") + evaluation(0)
    for step in (1, 2):
        expected.append(expected[-1] @ (np.eye(3) + 0.01 * PRESSURES[step]))
        parameters = cell_to_cellpar(expected[-1])
        out += f"{evaluation(step)} MD| Step number  {step}\n MD| Cell lengths [bohr]{columns(parameters[:3] / Bohr)}\n"
        out += f" MD| Cell angles [deg]{columns(parameters[3:])}\n"
    np.testing.assert_allclose(
        [each.cell for each in read(write(tmp_path, **TRAJECTORY, out=out + END))], expected, atol=1e-6
    )


def test_conjugate_gradients_take_the_labels_of_the_positions_tried_last(tmp_path):
    out = start("GEO_OPT") + " ***   CONJUGATE GRADIENTS   ***\n" + evaluation(0) + " OPT| Step number  0\n"
    out += evaluation(2) + evaluation(1) + " OPT| Step number  1\n" + END
    positions = xyz(POSITIONS[[0, 0, 1]], [2], [1], md=False)  # with the lowest energy of the line search
    assert_are_steps(read(write(tmp_path, pos=positions, out=out)), [1], has_stress=True)


def test_a_leading_blank_line_does_not_make_a_trajectory_a_molecule(tmp_path):
    files = {kind: "\n" + text for kind, text in TRAJECTORY.items()}
    assert_are_steps(read(write(tmp_path, **files, inp=INPUT.format(""))), STEPS)


def test_extended_xyz_is_in_hartree_too(tmp_path):
    files = {}
    for kind, name in {"pos": "pos", "frc": "force"}.items():
        title = f'Lattice="{columns(CELL).strip()}" Properties=species:S:1:{name}:R:3 pbc="T T F" Step=0 Time=0.000'
        count, _, *rows = TRAJECTORY[kind].splitlines(keepends=True)[:5]
        files[kind] = "".join([count, f"{title} Energy={ENERGIES[0]:.10f}\n", *rows])
    frames = read(write(tmp_path, **files))
    assert_are_steps(frames, [0])
    assert frames[0].pbc.tolist() == [True, True, False]


def test_a_changed_forces_file_is_converted_again_and_a_cut_one_gives_whole_frames(tmp_path, messages):
    assert len(read(write(tmp_path, **TRAJECTORY, inp=INPUT.format("")))) == 3
    assert_are_steps(read(write(tmp_path, frc=TRAJECTORY["frc"][:-5])), [0, 1])
    assert "did not finish; it has 2 complete frames" in messages.text


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (TRAJECTORY, "no file gives the cell"),
        (TRAJECTORY | {"inp": INPUT.format("&MD\nENSEMBLE NPT_I\n&END")}, "no file gives the cell"),
        ({"frc": TRAJECTORY["frc"]}, "no file here is named as the positions"),
        ({"out": start("ENERGY_FORCE") + evaluation(0) + evaluation(1) + END}, "several energies"),
        ({"out": start("ENERGY").replace("MODULE", "") + evaluation(0) + END}, "PRINT_LEVEL MEDIUM"),
        (TRAJECTORY | {"out": OUTPUT.replace("( QS )", "( NNP )")}, "force field"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(tmp_path, files, cause):
    with pytest.raises(nnet.UserError, match=cause):
        read(write(tmp_path, **files))


@pytest.mark.parametrize("file", ["w-pos-1.xyz", "w-frc-1.xyz", "w-1.cell", "w-1.stress"])
def test_damage_to_a_trajectory_changes_nothing_in_silence(tmp_path, messages, file):
    files = {"pos": xyz(POSITIONS, STEPS, md=False), "frc": xyz(FORCES, STEPS, md=False), "stress": stresses(STEPS)}
    source = write(tmp_path / "run", **files, cell=cells((i, CELL * (1 + i)) for i in STEPS))
    assert_no_silent_change(source, tmp_path, messages, file=file, rounds=40)


def test_damage_to_an_output_changes_nothing_in_silence(tmp_path, messages):
    runs = (start("ENERGY_FORCE") + evaluation(step, version) + END for step, version in enumerate([7, 2025]))
    assert_no_silent_change(write(tmp_path / "run", out="".join(runs)), tmp_path, messages, file="run.log")
