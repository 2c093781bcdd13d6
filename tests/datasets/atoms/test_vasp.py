"""VASP's OUTCAR and vasprun.xml, on generated look-alikes."""

import gzip
import re
from pathlib import Path

import ase
import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator
from mutations import assert_no_silent_change
from structures import rattled_crystals
from vasp_runs import outcar, vasprun

from nnet import UserError
from nnet.datasets import Structures
from nnet.datasets.atoms.formats.dft.outcar import read_outcar
from nnet.datasets.atoms.labels import LabelKeys

CASES = Path(__file__).parent / "cases"
STEPS = [0.156397, 0.452065, 0.073655, 0.216003]
CRYSTALS = rattled_crystals(3, symbols="Cu3Au")
BOTH = pytest.mark.parametrize(("name", "text_of"), [("OUTCAR", outcar), ("vasprun.xml", vasprun)])


def read(folder, name, text, **options):
    (folder / name).write_text(text)
    return list(Structures(folder / name, **options))


def assert_holds(samples, expected, stress=True):
    assert len(samples) == len(expected)
    for sample, atoms in zip(samples, expected, strict=True):
        assert sample.atomic_numbers.tolist() == atoms.numbers.tolist()
        assert sample.energy.item() == pytest.approx(atoms.get_potential_energy(), abs=1e-7)
        np.testing.assert_allclose(sample.pos, atoms.positions, atol=1e-5)
        np.testing.assert_allclose(sample.cell[0], atoms.cell, atol=1e-5)
        np.testing.assert_allclose(sample.forces, atoms.get_forces(), atol=1e-5)
        assert ("stress" in sample) == stress
        if stress:
            np.testing.assert_allclose(sample.stress[0], atoms.get_stress(), atol=1e-6)


def labelled(atoms, forces):
    atoms.calc = SinglePointCalculator(atoms, energy=-1.5, forces=forces, stress=-70.0 * np.arange(1, 7))
    return atoms


@pytest.mark.parametrize(
    ("case", "steps", "warning"),
    [
        ("vasp_ml_finished", [0, 1, 3], "left out 1 step that VASP's machine-learned force field predicted"),
        ("vasp_ml_running", [0, 1, 3], "did not finish; it has 3 complete frames"),
        ("vasp_nwrite0", [0, 3], "left out 2 steps for which it has no positions and forces"),
        ("vasp_vdw_columns", [0], ""),
    ],
)
def test_only_steps_that_dft_labelled_are_read(messages, case, steps, warning):
    samples = list(Structures(CASES / case))
    assert [each.energy.item() for each in samples] == pytest.approx([STEPS[step] for step in steps], abs=1e-6)
    np.testing.assert_allclose(samples[0].forces[0], [-0.044505, -0.347898, -0.552653], atol=1e-6)
    stress = [-0.010419, -0.006177, -0.007705, 0.002227, 0.002915, -0.006340]
    np.testing.assert_allclose(samples[0].stress[0], stress, atol=1e-6)
    assert warning in messages.text and bool(messages.warnings) == bool(warning)


def test_predicted_steps_of_a_vasprun_are_counted(tmp_path, messages):
    start, first, second, third = vasprun(CRYSTALS).split("<calculation>")
    predicted = re.sub(r"(?s)<scstep>.*</scstep>|</calculation>", "", second)
    text = f"{start}<calculation>{first}{predicted}<calculation>{predicted}</calculation><calculation>{third}"
    assert_holds(read(tmp_path, "vasprun.xml", text), CRYSTALS[::2])
    assert "left out 2 steps that VASP's machine-learned" in messages.text


def test_forces_keep_their_van_der_waals_term(tmp_path):
    text = outcar(CRYSTALS).replace("(eV/Angst)", "(eV/Angst),   FORCE-w/o vdW (eV/Angst)")
    text = re.sub(r"(?m)^((?: +-?\d+\.\d+){6})$", r"\1  9.0 9.0 9.0", text)
    assert_holds(read(tmp_path, "OUTCAR", text), CRYSTALS)


def test_early_versions_print_the_energy_before_the_forces(tmp_path):
    text = outcar(CRYSTALS, energy_first=True)
    assert_holds(read(tmp_path, "OUTCAR", text), CRYSTALS)
    assert_holds(read(tmp_path, "cut.OUTCAR", text[:-80]), CRYSTALS[:2])
    assert_holds(read(tmp_path, "running.OUTCAR", text[: text.index(" General")]), CRYSTALS)


@BOTH
def test_numbers_that_ran_together_are_parted(tmp_path, name, text_of):
    text = re.sub(r"(?<=\d) +-(?=\d)", "-", text_of(CRYSTALS))
    assert text != text_of(CRYSTALS)
    assert_holds(read(tmp_path, name, text), CRYSTALS)


def test_a_stress_that_fills_its_fields_is_parted(tmp_path):
    atoms = labelled(CRYSTALS[0].copy(), np.ones((4, 3)))
    text = outcar([atoms])
    line = re.search("in kB.*", text)[0]
    joined = "in kB " + "".join(f"{float(word):12.5f}" for word in line.split()[2:])
    assert len(joined.split()) == 3
    np.testing.assert_allclose(read(tmp_path, "OUTCAR", text.replace(line, joined))[0].stress[0], atoms.get_stress())


@BOTH
def test_an_overflow_costs_its_step_or_its_stress(tmp_path, messages, name, text_of):
    text = text_of(CRYSTALS).replace(f"{CRYSTALS[1].get_forces()[2, 1]:.8f}", "*" * 14)
    text = text.replace(f"{-10 * CRYSTALS[2].get_stress()[0] / ase.units.GPa:.8f}", "*" * 12)
    first, last = read(tmp_path, name, text)
    assert_holds([first], CRYSTALS[:1])
    assert_holds([last], CRYSTALS[2:], stress=False)
    assert "left out 1 step with a number that overflowed" in messages.text and "a stress that over" in messages.text


@BOTH
def test_runs_appended_to_one_file_keep_their_own_atoms(tmp_path, messages, name, text_of):
    others = rattled_crystals(2, symbols="Ag2Pt2")
    assert_holds(read(tmp_path, name, text_of(CRYSTALS) + text_of(others)), [*CRYSTALS, *others])
    assert not messages.warnings
    text = text_of(CRYSTALS)
    for value in (CRYSTALS[2].get_forces()[1, 1], CRYSTALS[2].get_potential_energy()):
        cut = text[: text.rindex(f"{value:.8f}") + 4]
        assert_holds(read(tmp_path, f"{value}.{name}", cut + text_of(others)), [*CRYSTALS[:2], *others])
    assert "did not finish before the next was appended" in messages.text


def test_counts_of_over_ten_kinds_or_a_thousand_atoms(tmp_path):
    dimensions = "   number of dos      NEDOS =    301   number of ions     NIONS = {}\n   ions per type =    {}\n"
    overflow = " Dimension of arrays:\n   k-points           NKPTS =      1   k-points in BZ     NKDIM =      2\n"
    for numbers, counts in [([*range(21, 33), 32], "   1" * 10 + "\n" + overflow), ([1, 1] + [8] * 1000, "   21000")]:
        positions = np.random.default_rng(0).uniform(0, 9, (len(numbers), 3))
        atoms = labelled(ase.Atoms(numbers, positions, cell=[9] * 3, pbc=True), positions / 2)
        text = re.sub("   ions per type.*\n", dimensions.format(len(atoms), counts), outcar([atoms]))
        assert read(tmp_path, f"{len(atoms)}.OUTCAR", text)[0].atomic_numbers.tolist() == numbers


def test_xenon_is_found_by_its_potential(tmp_path):
    kinds = "<rc><c>3</c><c>Cu</c><c>63.5</c><c>11</c><c>PAW_PBE Cu 01Jan2000</c></rc>"
    kinds += "<rc><c>1</c><c>X </c><c>131.3</c><c>8</c><c>PAW_PBE Xe 01Jan2000</c></rc>"
    text = vasprun(CRYSTALS).replace("<c>Au<", "<c>X <")
    text = text.replace("</atominfo>", f'<array name="atomtypes"><set>{kinds}</set></array></atominfo>')
    assert read(tmp_path, "vasprun.xml", text)[0].atomic_numbers.tolist() == [29, 29, 29, 54]


def test_a_vasprun_has_the_energy_of_the_ground_state_without_pv(tmp_path):
    def scstep(free, at_zero):
        return f'<scstep><energy><i name="e_fr_energy">{free}</i><i name="e_0_energy">{at_zero}</i></energy></scstep>'

    text = vasprun(CRYSTALS[:1], PSTRESS=10).replace('<structure name="">', scstep(-3, -2.75) + "<structure>")
    text = text.replace("</calculation>", 70 * scstep(-9, -9) + "</calculation>")  # of a linear response
    free_energy = CRYSTALS[0].get_potential_energy() - ase.units.GPa * CRYSTALS[0].get_volume()
    assert read(tmp_path, "vasprun.xml", text)[0].energy.item() == pytest.approx(free_energy + 0.25, abs=1e-5)
    sample = Structures(tmp_path, energy_key="free_energy")[0]
    assert sample.energy.item() == pytest.approx(free_energy, abs=1e-5)


@pytest.mark.parametrize(("name", "format"), [("OUTCAR", "vasp-out"), ("vasprun.xml", "vasp-xml")])
def test_a_plain_run_has_the_bits_that_ase_reads(tmp_path, name, format):
    samples = read(tmp_path, name, outcar(CRYSTALS) if name == "OUTCAR" else vasprun(CRYSTALS, PSTRESS=3.0))
    for sample, atoms in zip(samples, ase.io.read(tmp_path / name, ":", format), strict=True):
        assert sample.energy.item() == atoms.get_potential_energy()
        for own, theirs in [("pos", atoms.positions), ("forces", atoms.get_forces()), ("stress", atoms.get_stress())]:
            assert sample[own].numpy().tobytes() == theirs.astype(np.float32).tobytes()


def test_selective_dynamics_of_a_vasprun_fixes_atoms(tmp_path):
    flags = '<varray name="selective"><v>F F F</v><v>T T F</v><v>T T T</v><v>F F F</v></varray></structure>'
    sample = read(tmp_path, "vasprun.xml", vasprun(CRYSTALS).replace("</structure>", flags, 1))[1]
    assert sample.fixed.tolist() == [True, False, False, True]


def test_bands_give_no_labels_and_isif_1_no_stress(tmp_path, messages):
    texts = {
        "bands.OUTCAR": outcar(CRYSTALS, "   ICHARG =     11\n"),
        "bands.xml": vasprun(CRYSTALS, ICHARG=11),
        "gw.xml": re.sub(r"(?s)<scstep>.*</energy>", "", vasprun(CRYSTALS)),
        "trace.OUTCAR": outcar(CRYSTALS, "   ISIF   =      1\n"),
        "trace.xml": vasprun(CRYSTALS, ISIF=1),
        "without.OUTCAR": re.sub("  in kB.*\n", "", outcar(CRYSTALS)),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert_holds(Structures(tmp_path), 3 * CRYSTALS, stress=False)
    assert len(messages.warnings) == 3 and "did not finish" not in messages.text
    assert all(text in messages.text for text in ("not self-consistent", "as after GW", "ISIF=1"))


def test_a_frame_has_the_charge_and_a_fixed_multiplicity(tmp_path):
    path = tmp_path / "OUTCAR"
    path.write_text(
        outcar(CRYSTALS[:1], "   ZVAL   =  11.00 11.00\n   NELECT =      43.0000\n   NUPDOWN=       1.0000\n")
    )
    (frame,) = read_outcar(path, LabelKeys())
    assert (frame.charge, frame.spin) == (1, 2)


@BOTH
@pytest.mark.parametrize("end", [None, -15])
def test_a_damaged_step_is_an_error_even_in_a_run_that_did_not_finish(tmp_path, name, text_of, end):
    text = text_of(CRYSTALS).replace(f"{CRYSTALS[1].get_forces()[2, 1]:.8f}", "0.1x")[:end]
    with pytest.raises(UserError, match=rf"{name}: at or before line \d+: expected numbers, but found '.*0\.1x"):
        read(tmp_path, name, text)


def test_ill_formed_xml_is_an_error_only_where_it_hides_a_step(tmp_path, messages):
    text = vasprun(CRYSTALS).replace("<kpoints>", '<i type="string" name="SYSTEM">Cu & Au <111></i>\n<kpoints>')
    assert_holds(read(tmp_path, "a.xml", text.replace("</modeling>", "<dos></total>\n</modeling>")), CRYSTALS)
    assert f"line {text.count(chr(10))} is not well-formed XML (mismatched tag), after its last step" in messages.text
    with pytest.raises(UserError, match=r"b.xml: line \d+ is not well-formed XML \(mismatched tag\)"):
        read(tmp_path, "b.xml", text.replace("</calculation>", "</total></calculation>", 1))


@BOTH
def test_a_cut_archive_and_zeros_at_the_end_give_the_whole_frames(tmp_path, name, text_of):
    text = text_of(CRYSTALS)
    assert_holds(read(tmp_path, name, text[:-200] + "\0" * 99), CRYSTALS[:2])
    (tmp_path / f"cut.{name}.gz").write_bytes(gzip.compress(text_of(20 * CRYSTALS).encode(), 0)[:-3000])
    samples = list(Structures(tmp_path / f"cut.{name}.gz"))
    assert len(samples) > 40
    assert_holds(samples, (20 * CRYSTALS)[: len(samples)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("OUTCAR", outcar(CRYSTALS)),
        ("early.OUTCAR", outcar(CRYSTALS, energy_first=True)),
        ("learning.OUTCAR", (CASES / "vasp_ml_finished/OUTCAR").read_text()),
        ("vasprun.xml", vasprun(CRYSTALS)),
    ],
    ids=lambda value: value[:12],
)
def test_no_damage_changes_a_run_in_silence(tmp_path, messages, name, text):
    (tmp_path / name).write_text(text)
    assert_no_silent_change(tmp_path / name, tmp_path, messages)
