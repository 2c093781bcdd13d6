"""Extended and plain xyz as people and programs write it. The files in cases/user_files are generated with EMT."""

import errno
import gzip
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.io.extxyz import key_val_str_to_dict
from mutations import assert_no_silent_change
from structures import rattled_crystals

from nnet import UserError
from nnet.datasets import Structures
from nnet.datasets.atoms.formats.base import reading
from nnet.datasets.atoms.formats.extxyz import read_extxyz
from nnet.datasets.atoms.formats.extxyz_comment import parse_comment
from nnet.datasets.atoms.labels import LabelKeys

CASES = Path(__file__).parent / "cases/user_files"
COMMENT = 'Lattice="4 0 0 0 5 0 0 0 6" Properties=species:S:1:pos:R:3:forces:R:3 energy=-1.5'
ROWS = "Cu 0 0 0 0.25 0 0\nH 1 1 1 -0.25 0 0\n"


@pytest.fixture
def read(tmp_path):
    def read(comment=COMMENT, rows=ROWS, count=2, encoding="utf-8", **arguments):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.xyz"
        path.write_text(f"{count}\n{comment}\n{rows}", encoding=encoding)
        return Structures(path, **arguments)[0]

    return read


def test_the_cases_give_their_right_values(messages):
    assert Structures(CASES / "bare_energy_word.xyz")[0].energy.item() == pytest.approx(0.423866, abs=1e-6)
    assert Structures(CASES / "pbc_as_text.xyz")[0].pbc.tolist() == [[True, True, False]]
    assert not messages.warnings
    assert Structures(CASES / "numeric_species.xyz")[0].atomic_numbers[0] == 79
    assert "read as atomic numbers" in messages.warnings[0]
    for name in ("stated_unit.xyz", "gap_sigma.xyz"):
        sample = Structures(CASES / name)[0]
        assert sample.energy.item() == pytest.approx(0.156397, abs=1e-6)
        assert sample.forces[0].tolist() == pytest.approx([-0.044505, -0.347898, -0.552653], abs=1e-6)
    assert "stated_unit.xyz: reading forces from 'force', energy in hartree." in messages.text
    with pytest.raises(UserError, match=r"column.xyz, frame 0: row 1 .* has 8 columns, and Properties names 7"):
        len(Structures(CASES / "undeclared_column.xyz"))


def test_a_unit_that_no_longer_holds_is_not_given_back_with_predictions():
    info, _ = next(read_extxyz(CASES / "stated_unit.xyz", LabelKeys())).extras.decode()
    assert info["input_energy-unit"] == "hartree" and "energy-unit" not in info


@pytest.mark.parametrize(
    "line",
    [
        'a=1 b = 2.5 c= "1 2 3" d ="T F" e=T flag f="two words" g={1.5,2} h=[3, 4] "i j"=k uid=007 l=x=y',
        r'm="say \"so\"" n="_JSON {\"o\": [1, 2]}" p="_JSON [[1, 2], [3, 4]]" q=1e400 r=99999999999999999999',
        " i =  12, time =  6.000, E =  -17.16",
        "Bob's water, from C:\\runs",
    ],
)
def test_a_comment_that_ase_reads_rightly_is_read_as_it_does(line):
    np.testing.assert_equal(parse_comment(line, LabelKeys()), key_val_str_to_dict(line))


@pytest.mark.parametrize(
    "comment",
    [
        f"energy forces stress pbc {COMMENT} lattice energy",
        f"note=it's {COMMENT}",
        f'note="" {COMMENT}',
        f"{COMMENT} energy=-1.5",
        COMMENT.replace("-1.5", "-0.15D+01").replace('"4 0', '"0.4d1 0'),
        COMMENT.replace('"4 0 0 0 5 0 0 0 6"', "[[4, 0, 0], [0, 5, 0], [0, 0, 6]]"),
        COMMENT.replace("-1.5", "-1500 meV force_unit=eV/Ang"),
        COMMENT.lower(),
    ],
)
def test_other_ways_to_write_a_comment_read_the_same(read, messages, comment):
    sample = read(comment)
    assert (sample.energy, sample.forces[0, 0], sample.cell[0].diag().tolist()) == (-1.5, 0.25, [4, 5, 6])
    assert sample.pbc.all() and not messages.warnings


@pytest.mark.parametrize(
    "text", ["T T F", "t,t,f", "1 1 0", "TTF", "(True, True, False)", ".true. .TRUE. .false.", "[np.True_ true no]"]
)
def test_spellings_of_pbc(read, text):
    assert read(f'{COMMENT} pbc="{text}"').pbc.tolist() == [[True, True, False]]


def test_species_and_numbers_of_other_programs(read):
    sample = read(rows="Cu1 0 0 0 2.5D-01 0 0  # a site\nD 1 1 1.0d0 -2.5*^-1 0 0\n")
    assert sample.atomic_numbers.tolist() == [29, 1] and sample.forces[:, 0].tolist() == [0.25, -0.25]


def test_config_type_stays_text(read):
    assert [read(f"{COMMENT} config_type={text}").config_type for text in ("001", "1.50", "T")] == ["001", "1.50", "T"]


def test_plain_xyz_with_free_text_in_latin_1(read, messages):
    sample = read("minimum energy structure, 1.7 Å [à vérifier", "Cu 0 0 0\nH 1 1 1\n", encoding="latin-1")
    assert "energy" not in sample and not sample.pbc.any() and sample.pos[1, 0] == 1 and not messages.warnings


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"comment": "energy=1"}, "the columns after the positions are ignored"),
        ({"comment": COMMENT.replace("Lattice", "cell")}, "If 'cell' is the cell"),
        ({"stress_key": "dft_stress"}, "no frame has a label named 'dft_stress'"),
        ({"comment": f"{COMMENT} energy_unit=eV", "units": "Ry"}, "contradicts units=Ry"),
    ],
)
def test_what_is_passed_over_is_said(read, messages, arguments, warning):
    read(**arguments)
    assert [warning in text for text in messages.warnings] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"comment": f'{COMMENT} pbc="T T"'}, "pbc is 'T T'"),
        ({"comment": f"{COMMENT} pbc=periodic"}, "pbc is 'periodic'"),
        ({"comment": f"{COMMENT} energy=2"}, "gives energy twice"),
        ({"comment": COMMENT.replace("-1.5", "T")}, "'energy' must be one number"),
        ({"comment": COMMENT.replace(" 6", "")}, "Give nine numbers"),
        ({"comment": COMMENT.replace("pos", "xyz")}, "must have the species and positions"),
        ({"comment": COMMENT.replace("forces:R:3", "forces:R")}, "with a type and a width"),
        ({"comment": COMMENT.replace("forces:R:3", "x:R:1000000000")}, "1,000,000,004 columns, and at most"),
        ({"comment": COMMENT.replace("forces:R:3", "move_mask:L:3")}, "'0.25' among the move_mask, which is not T or"),
        ({"count": 10**12}, "1,000,000,000,000 atoms"),
        ({"rows": ROWS.replace("Cu", "CA1")}, "'CA1' is no chemical symbol"),
        ({"rows": ROWS.replace("-0.25", "-0,25")}, "row 2 of its atoms has '-0,25' among the forces"),
        ({"encoding": "utf-16"}, "it is not UTF-8"),
    ],
)
def test_a_fault_is_named(read, arguments, message):
    with pytest.raises(UserError, match=r"0\.xyz") as error:
        read(**arguments)
    assert message in str(error.value) and "truncated" not in str(error.value)


def test_a_line_of_3_gib_is_refused_in_little_memory(tmp_path):
    (tmp_path / "a.xyz.gz").write_bytes(gzip.compress(b"1" * 2**22) * 768)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"a\.xyz\.gz, frame 0: a line has over"):
            len(Structures(tmp_path / "a.xyz.gz"))
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_mutated_file_gives_true_frames_or_an_error(tmp_path, messages):
    ase.io.write(tmp_path / "a.xyz", rattled_crystals(3))
    assert_no_silent_change(tmp_path / "a.xyz", tmp_path, messages)


def test_a_qm9_file_with_a_row_too_many_or_too_few_is_refused(tmp_path):
    rows = "\ngdb 1\t" + "0.5\t" * 15 + "\nO\t0\t0\t0\t-0.5\nH\t1\t0\t0\t0.2\nH\t0\t1\t0\t2.5*^-1\n1 2 3\nO\tO\nI\tI\n"
    for count in (2, 3, 4):
        (tmp_path / f"{count}.xyz").write_text(f"{count}{rows}")
    assert len(Structures(tmp_path / "3.xyz")[0].pos) == 3
    for count, message in {2: "more rows of atoms than the 2", 4: "4 atoms with a charge"}.items():
        with pytest.raises(UserError, match=message):
            len(Structures(tmp_path / f"{count}.xyz"))


def test_a_mutated_qm9_file_gives_its_molecule_or_an_error(tmp_path, messages):
    properties = "".join(f"{number / 8:.4f}\t" for number in range(15))
    rows = "O\t0.0\t0.1\t0.2\t-0.5\nH\t1.0\t0.1\t0.2\t0.25\nH\t0.0\t1.1\t0.2\t0.25\n"
    (tmp_path / "1.xyz").write_text(f"3\ngdb 1\t{properties}\n{rows}1671.4\t3803.6\t3907.7\nO\tO\nI\tI\n")
    assert_no_silent_change(tmp_path / "1.xyz", tmp_path, messages, target="gap")


def test_only_a_format_that_is_unchecked_is_announced(tmp_path, messages):
    (crystal,) = rattled_crystals(1)
    for name in ("a.traj", "a.json", "a.cif", "POSCAR", "a.xsf"):
        ase.io.write(tmp_path / name, crystal)
        assert len(Structures(tmp_path / name)[0].pos) == len(crystal)
    shutil.copy(CASES / "bare_energy_word.xyz", tmp_path / "frames")
    assert Structures(tmp_path / "frames")[0].energy.item() == pytest.approx(0.423866, abs=1e-6)
    assert ["a.xsf: ASE reads it as xsf, a format that is unchecked" in text for text in messages.warnings] == [True]


def test_a_failure_of_ase_is_reported_as_such(tmp_path):
    (tmp_path / "a.xsf").write_text("CRYSTAL\nSOMETHING NEW\n")
    with pytest.raises(UserError, match=r"a\.xsf, frame 0: ASE cannot read it as xsf \(\w+Error") as error:
        len(Structures(tmp_path / "a.xsf"))
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (OSError(errno.ENOSPC, "full"), f"{tempfile.gettempdir()}: the disk or your quota is full"),
        (MemoryError(), "out of memory"),
        (OSError(errno.EIO, "bad"), "Input/output error"),
        (EOFError("Compressed file ended"), "it is truncated"),
        (gzip.BadGzipFile("Not a gzipped file"), "cannot be decompressed"),
    ],
)
def test_a_known_cause_is_named(cause, message):
    with pytest.raises(UserError, match=f"a.traj.gz: .*{message}"), reading(Path("a.traj.gz")):
        raise cause
