"""Which columns of id_prop.csv become the names and the target."""

import random

import ase.io
import pytest
from mutations import HARMFUL, HARMLESS
from structures import rattled_crystals

from nnet import UserError
from nnet.datasets import Calculations, Structures

GAPS = {"2": 7.5, "0": 1.25, "3": 3.25, "1": 0.5}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "cifs").mkdir()
    for number, atoms in enumerate(rattled_crystals(4)):
        ase.io.write(folder / f"{number}.cif", atoms)
    return folder


def table(header, row):
    return header + "\n" + "".join(row.format(i=i, id=id, gap=gap) + "\n" for i, (id, gap) in enumerate(GAPS.items()))


def targets(folder, text, target="target"):
    (folder / "id_prop.csv").write_text(text)
    return {each.name: each.energy.item() if "energy" in each else None for each in Structures(folder, target=target)}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",id,gap", "{i},{id},{gap}"),
        (",Unnamed: 0,structure,gap", "{i},{i},{id},{gap}"),
        ("index,gap,id", "{i},{gap},{id}"),
        ("Band gaps,,\n,id,gap", "{i},{id},{gap}"),
        (",gap", "{id},{gap}"),
        ('"id" "gap"', '"row{i}" "{id}" {gap}'),
    ],
)
def test_an_index_is_neither_the_name_nor_the_target(folder, messages, header, row):
    assert targets(folder, table(header, row)) == GAPS
    assert "id_prop.csv: reading the target from column 'gap'." in messages.text and not messages.warnings
    assert targets(folder, table(header, row), "gap") == GAPS


def test_an_index_does_not_stand_in_for_a_missing_file(folder):
    with pytest.raises(UserError, match=r"line 2: there is no 9\.cif"):
        targets(folder, table(",id,gap", "{i},{id},{gap}").replace("0,2,", "0,9,"))


def test_logicals_are_numbers(folder, messages):
    text = "id,is_metal,nsites\n0,True,4\n1,False,2\n2,TRUE,8\n3,false,6\n"
    assert list(targets(folder, text).values()) == [1, 0, 1, 0]
    assert "the target from column 'is_metal'" in messages.text


def test_an_empty_target_is_not_filled_from_another_column(folder):
    assert targets(folder, "id,nsites,target\n0,4,1.5\n1,2,\n") == {"0": 1.5, "1": None}


@pytest.mark.parametrize(
    ("text", "target", "warning"),
    [
        (table("id,gap,n", "{id},{gap} eV,{gap}"), "target", "column 'gap' holds no numbers, so the target is column"),
        (table("id,gap", "{id},{gap}"), "gpa", "no frame has a label named 'gpa'. It has gap"),
        ("0,1.5\n1,2.5\n2,3.5\n", "target", "no row names 1 of the CIFs beside it, such as 3.cif"),
    ],
)
def test_what_is_passed_over_is_said(folder, messages, text, target, warning):
    targets(folder, text, target)
    assert [warning in each for each in messages.warnings] == [True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,gap\n0,2\n1,0,5\n2,7,5\n", "line 3 has 3 cells, and the header names 2"),
        ("id,gap\n0,2,5\n1,7,5\n", "line 2 has 3 cells, and the header names 2"),
        ("id,gap,\n0,2,\n1,7,5\n", "line 3 has 3 cells, and the header names 2"),
        (table("", "{i},{id},{gap}"), "column 1 and column 2 could each name the CIFs"),
        ("id,gap,gap\n0,1.5,2.5\n", "two columns are headed 'gap'"),
    ],
)
def test_a_table_in_doubt_is_refused(folder, text, message):
    with pytest.raises(UserError, match=f"id_prop.csv: {message}"):
        targets(folder, text)


def test_a_mutated_table_gives_true_targets_or_an_error(folder, messages):
    """A doubled row is a valid table, so `assert_no_silent_change`, which allows no repeats, does not fit."""
    draw = random.Random(0)
    for kind, mutate in [*HARMLESS.items(), *draw.choices(list(HARMFUL.items()), k=40)]:
        (folder / "id_prop.csv").write_bytes(mutate(table("id,gap,n", "{id},{gap},4"), draw).encode())
        messages.warnings.clear()
        try:
            samples = list(Structures(folder, target="gap"))
        except UserError as error:
            assert kind in HARMFUL and "id_prop.csv" in str(error)
            continue
        found = [(each.name, each.energy.item()) for each in samples if "energy" in each]
        assert set(found) <= set(GAPS.items()), kind
        assert found == list(GAPS.items()) or (kind in HARMFUL and messages.warnings), kind


def test_with_drop_a_bad_or_missing_cif_costs_only_its_row(folder, messages):
    (folder / "4.cif").write_text("data_cut\n_cell_length_a 3\n")
    with pytest.raises(UserError, match=r"4\.cif"):
        targets(folder, table("id,gap\n4,1\n5,1", "{id},{gap}"))
    kept = Calculations(folder, target="gap", drop=True)
    assert {each.name: each.energy.item() for each in [*kept.training, *kept.validation]} == GAPS
    assert [("4.cif" in text, "5.cif" in text) for text in messages.warnings] == [(True, False), (False, True)]
