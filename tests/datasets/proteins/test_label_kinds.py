"""Numbers, yes-or-no columns and labels of residues, as users type them. And sequences on both sides of a split."""

import math
import shutil

import gemmi
import numpy as np
import pytest
from proteins import write_protein
from scipy.spatial import KDTree

from nnet import UserError
from nnet.datasets import Proteins, read_protein
from nnet.datasets.proteins.files import NAMES, read_file, residue_names
from nnet.datasets.proteins.scored_structures import with_scores
from nnet.datasets.proteins.similarity import families, identity, similar

LETTERS = list("GASPVTCILNDQKEMHFRYW")


@pytest.fixture
def table(tmp_path):
    """Write a table about four proteins of six residues, and return its training samples."""
    for number, name in enumerate("abcd"):
        write_protein(tmp_path / f"{name}.pdb", residues=6, seed=number)

    def samples(text, **arguments):
        header, *rows = text.strip().splitlines()
        separator = next(each for each in ";\t," if each in header)
        lines = [f"{header}{separator}split"]
        lines += [f"{row.strip()}{separator}{'valid' if row.strip()[0] == 'd' else 'train'}" for row in rows]
        (tmp_path / "table.csv").write_text("\r\n".join(lines))
        training = Proteins(tmp_path / "table.csv", **arguments).training
        return [training[index] for index in range(len(training))]

    return samples


@pytest.mark.parametrize(
    "text",
    [
        "file,Tm,pH\na,51.5,7\nb,,-0.25\nc,1200,\nd,1,1",
        "FILE;tm;PH\na;51,5;7,0\nb;NA;\N{MINUS SIGN}0,25\nc;1,2E3;n/a\nd;1;1",
        'file,ph,other,tm\na,+7.,x,"51.5"\nb,-.25,y,nan\nc,-,z,1.2e+3\nd,1,,1',
    ],
)
def test_numbers_with_gaps_read_alike_however_they_are_typed(table, text):
    samples = table(text, kind="numbers", column="Tm, pH")
    np.testing.assert_equal([each.y.tolist() for each in samples], [[51.5, 7], [math.nan, -0.25], [1200, math.nan]])
    assert samples[0].targets == ("Tm", "pH")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("<5", "line 3: '<5' in the column 'label' is not a number"),
        ("45 °C", "is not a number"),
        ("1e999", "is not a number"),
        ('"1,250"', "line 3: the comma of '1,250' may mark decimals or thousands"),
    ],
)
def test_what_is_not_plainly_a_number_is_refused(table, cell, message):
    with pytest.raises(UserError, match=message):
        table(f"file,label\na,1\nb,{cell}\nd,3", kind="numbers")


def test_yes_or_no_columns_are_labels_and_an_empty_cell_is_unknown(table):
    first, second = table("file,x,y\na,Yes,0\nb,,TRUE\nc,,\nd,no,1.0", column="x,y")
    assert (first.labels, second.labels, second.unknown_labels) == (("x",), ("y",), ["x"])
    with pytest.raises(UserError, match="line 2: '2' in the column 'y' is neither yes nor no"):
        table("file,x,y\na,1,2\nd,0,1", column="x,y")


@pytest.mark.parametrize(("labels", "warns"), [(range(12), False), (range(40, 64, 2), True), (np.arange(12) / 8, True)])
def test_labels_that_look_like_measurements_are_pointed_out(tmp_path, messages, labels, warns):
    rows = [f"{write_protein(tmp_path / f'{n}.pdb', seed=n).name},{label}" for n, label in enumerate(labels)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    Proteins(tmp_path).label_names()
    assert ("look like measurements" in messages.text and "regress.py" in messages.text) == warns


def test_residues_are_labelled_by_a_string_or_by_number(table, messages):
    def labels(text, **arguments):
        return [list(each.residue_labels) for each in table(text, kind="residues", **arguments)]

    site = [list("010010"), list("000001")]
    assert labels("file,label\na,010010\nb,000001\nd,100000") == site
    assert labels("file,chain,residue\na,A,2\nb,A,6.0\na,A,5\nd,A,1") == site
    assert labels("file,ResNum,label\na,2,1\na,5,1\nb,6,1\nd,1,1") == site
    several = "file,chain,residue,label\na,A,1,Zn\na,A,3,Ca\nd,A,1,Zn"
    assert labels(several) == [["Zn", None, "Ca", None, None, None]] and "unlisted=" in messages.text
    assert labels(several, unlisted="-") == [["Zn", "-", "Ca", "-", "-", "-"]]
    assert labels("file,label\na,HH?-E?\nd,HHHHHH") == [["H", "H", None, "-", "E", None]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na,0101\nd,010101", r"a\.pdb has 6 residues, and its label 4 letters"),
        ("file,chain,residue\na,A,9\nd,A,1", r"line 2: a\.pdb has no residue 9 in chain A"),
        ("file,chain,residue\na,B,1\nd,A,1", "Its chains are A"),
        ("file,residue\na,1-3\nd,1", "line 2: '1-3' is no residue's number"),
        ("file,residue,label\na,1,x\na,1,y\nd,1,x", "line 3: residue 1 has another label on line 2"),
    ],
)
def test_labels_that_do_not_fit_their_residues_are_refused(table, text, message):
    with pytest.raises(UserError, match=message):
        table(text, kind="residues")


def test_scores_land_on_the_residues_that_were_read_in_real_files(outside, tmp_path):
    paths = [
        path
        for path in (outside / "data/proteins/awkward").iterdir()
        if path.suffix != ".json" and "rna" not in path.name
    ]
    for path in paths:
        content, protein = read_file(path), read_protein(path)
        scores = (1 + np.arange(len(protein.pos)) % 97) / 100
        text, extension = with_scores(content, "", scores)
        (written := tmp_path / f"scored{extension}").write_text(text)
        assert residue_names(text.encode()) == residue_names(content), path
        structure = gemmi.read_structure(str(written))  # its atoms live only as long as it does
        carbons = [site.atom for site in structure[0].all() if site.atom.name == "CA"]
        found = [carbons[place].b_iso for place in KDTree([x.pos.tolist() for x in carbons]).query(protein.pos)[1]]
        np.testing.assert_allclose(found, 100 * scores, atol=0.01, err_msg=str(path))
    assert len(paths) == 16


def mutated(sequence, share, generator):
    letters = np.where(
        generator.random(len(sequence)) < share, generator.choice(LETTERS, len(sequence)), list(sequence)
    )
    return "".join(np.delete(letters, generator.integers(len(letters), size=2)))


def test_homologues_with_gaps_are_found_and_strangers_with_one_tag_are_not():
    generator = np.random.default_rng(0)
    originals = ["MGSSHHHHHHSSGLVPRGSH" + "".join(generator.choice(LETTERS, n)) for n in range(80, 280, 2)]
    copies = [mutated(each, 0.25, generator)[25:] for each in originals]
    matches = list(similar(copies, originals))
    assert [(each.query, each.target) for each in matches] == [(n, n) for n in range(100)]
    assert np.mean([each.identity for each in matches]) == pytest.approx(0.75, abs=0.03)
    assert len(set(families(originals, list(map(str, range(100)))))) == 100
    assert identity("ACD", "ACD") == 1 and identity("ACD", "WWWWWWW") == 0


def test_thousands_of_variants_of_one_protein_are_one_family():
    generator = np.random.default_rng(0)
    original = "".join(generator.choice(LETTERS, 60))
    variants = [mutated(original, 0.03, generator) for _ in range(1000)]
    assert len(set(families(variants, list(map(str, range(1000)))))) == 1


def write_sequence(path, sequence):
    lines = write_protein(path, residues=len(sequence)).read_text().splitlines()
    names = [NAMES[LETTERS.index(letter)] for letter in sequence]
    path.write_text("".join(f"{line[:17]}{name}{line[20:]}\n" for line, name in zip(lines, names, strict=True)))


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_split_keeps_similar_sequences_on_one_side(tmp_path, seed):
    generator = np.random.default_rng(seed)
    rows = ["file,label"]
    for family in range(20):
        original = "".join(generator.choice(LETTERS, 80))
        for member in range(3):
            write_sequence(tmp_path / f"{family}_{member}.pdb", mutated(original, 0.08, generator))
            rows.append(f"{family}_{member}.pdb,{family % 2}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))

    def sides(**arguments):
        proteins = Proteins(tmp_path, split_seed=seed, **arguments)
        sets = proteins.training, proteins.validation, proteins.test["test"]
        return [{entry.name.partition("_")[0] for entry in each.entries} for each in sets]

    assert sum(map(len, sides())) == 20 < sum(map(len, sides(group_similar=False))) and all(sides())


def test_variants_of_one_protein_are_still_split_with_a_warning(tmp_path, messages):
    write_protein(tmp_path / "0.pdb", residues=40)
    for number in range(1, 20):
        shutil.copy(tmp_path / "0.pdb", tmp_path / f"{number}.pdb")
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *(f"{n}.pdb,{n}" for n in range(20))]))
    assert len(Proteins(tmp_path, kind="numbers").validation) == 2 and "one or two families" in messages.text


def test_classes_that_are_one_family_each_stay_in_training(tmp_path, messages):
    rows = [f"{write_protein(tmp_path / f'{n}.pdb', residues=40, seed=n % 8).name},{n % 8}" for n in range(80)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    assert len({entry.labels for entry in Proteins(tmp_path).training.entries}) == 8 and "families" in messages.text
