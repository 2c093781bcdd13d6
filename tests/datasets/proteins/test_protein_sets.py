"""Folders with a labels.csv, the official layouts and their downloads."""

import hashlib
import json
import shutil
import zipfile
from collections import Counter

import pytest
from proteins import write_protein

from nnet import UserError
from nnet.datasets import Proteins
from nnet.datasets.proteins import downloads
from nnet.experiments.loading import load_datasets
from nnet.options import EarlierRun, Options, options_in_force

CLEAN = 'file,labels,split\na.pdb,"1.10;1.1",train\nsub/b.pdb,1.1,train\nc.pdb,1.10,valid\nd.pdb,007,test\n'
LABELS = {
    "train": {"a.pdb": ("1.1", "1.10"), "sub/b.pdb": ("1.1",)},
    "val": {"c.pdb": ("1.10",)},
    "test": {"d.pdb": ("007",)},
}


@pytest.fixture
def layouts(outside):
    return outside / "data/proteins/layouts"


@pytest.fixture
def four(tmp_path):
    for name in ("a", "sub/b", "c", "d"):
        write_protein(tmp_path / f"data/{name}.pdb")
    return tmp_path / "data"


def sets_of(proteins):
    return {"train": proteins.training, "val": proteins.validation, **proteins.test}


def labels_of(proteins):
    return {name: {each.name: each.labels for each in dataset} for name, dataset in sets_of(proteins).items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        '\ufeffFile;Labels;Split;\r\n;;;\r\na.pdb;"1.10;1.1";Train;\r\nsub\\b.pdb;1.1;TRAIN;\r\n\r\nc.pdb;1.10;Validation;\r\nd.pdb;007;test;\r\n;;;\r\n',
        "My enzymes\t\t\n\nsplit\tid\tlabel\ntrain\tA\t1.1 | 1.10\ntrain\tb\t1.1\nval\tc.pdb \t 1.10\ntest\td\t007",
        ",file,labels,split\n0,a,\"['1.10', '1.1']\",train\n1,b,['1.1'],train\n2,c,['1.10'],valid\n3,d,['007'],test",
        "Unnamed: 0;file;label;split\n0;a;[1.10, 1.1];train\n1;b;[1.1];train\n2;c;[1.10];valid\n3;d;[007];test",
        "file,label,split\na,['1.10' '1.1'],train\nb,[np.str_('1.1')],train\nc,{'1.10'},valid\nd,\"('007',)\",test",
        "name,pdb,label,split\nkinase,a,1.1;1.10,train\nc,b,1.1,train\nlyase,c,1.10,valid\nligase,d,007,test",
        "id,pdb_id,label,split\n0,A,1.1;1.10,train\n1,B,1.1,train\n2,C,1.10,valid\n3,D,007,test",
        'sep=,\rfile name, labels, split\ra.pdb, "1.1, 1.10", train\rb.pdb, 1.1, train\rc.pdb, 1.10, dev\rd.pdb, 007, test\r',  # noqa: E501
    ],
)
def test_a_table_as_people_save_it_gives_the_same_labels_as_text(four, text):
    (four / "labels.csv").write_bytes(text.encode())
    assert labels_of(Proteins(four)) == LABELS
    assert Proteins(four).label_names() == (["007", "1.1", "1.10"], True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("valid", "vaild"), r"labels\.csv, line 4: the split is 'vaild'"),
        (CLEAN + "sub/../a.pdb,2,test\n", r"line 6: sub/\.\./a\.pdb is on line 2 too"),
        (CLEAN.replace('"1.10;1.1"', "1.10,1.1"), "line 2 has more cells than the header"),
        (CLEAN.replace("labels", "family"), "no column 'label'.* column=. It has: file, family, split"),
        ("file;labels\na.pdb;1,1\nc.pdb;1,10", "line 2: '1,1' may be two labels, or one with a decimal comma"),
        (CLEAN.partition("\n")[2], "has no header"),
        (CLEAN.replace(".pdb", ".cif"), "line 2: there is no file 'a.cif'.* None of the 4 rows can be used"),
        ("name,code,label\nkinase,a,x", "looked for under 'name', of the columns name, code, label"),
        ("file,split,label,split\na,train,x,test", "line 1 has two columns named 'split'. Remove or rename one"),
        ("file,chain,label,chain\na,A,x,B", "two columns named 'chain'"),
        ("file,label,label\na,x,y", "two columns named 'label'. Keep one, with ;"),
        ("file,label\na,['x']\nc,y", "line 3: y is not a whole list"),
        ("file,label\na,\"['x', 'y\"\nc,['y']", "line 2: .* is not a whole list"),
        ("file,label\na,['x' 'y' ... 'z']", "line 2: .* is not a whole list"),
        ('file,label\na,"[0, 1, 0]"\nc,"[1, 0, 0]"', "line 2: .* looks like a flag for each class"),
        (CLEAN.replace('1.1",', "1.1,"), "Check its quotes"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(four, text, message):
    (four / "labels.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        len(Proteins(four).training)


def test_an_empty_list_is_no_label_and_a_name_may_stand_in_brackets(four):
    (four / "labels.csv").write_text("file,label,split\na,\"['x, z', 'y']\",train\nb,[],train\nc,['y'],valid")
    assert labels_of(Proteins(four))["train"] == {"a.pdb": ("x, z", "y"), "sub/b.pdb": ()}
    (four / "labels.csv").write_text('file,label,split\na,[2Fe-2S],train\nb,"(2R,3S)",train\nc,[4Fe-4S],valid')
    assert Proteins(four).label_names() == (["(2R,3S)", "[2Fe-2S]", "[4Fe-4S]"], False)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("file,label,set\na,x,train\nb,x,train\nc,x,test\nd,x,test", "the column 'set' is not read"),
        ("file,label\na,x\nb,nan\nc,x\nd,x", "'nan' is taken as a label"),
        ("name,pdb,label\na,b,x\nb,c,x\nc,d,x\nd,a,x", "'name' and 'pdb' name different files"),
    ],
)
def test_a_doubtful_column_is_warned_of(four, messages, text, warning):
    (four / "labels.csv").write_text(text)
    Proteins(four).label_names()
    assert warning in "".join(messages.warnings)


@pytest.mark.parametrize(("name", "line", "split"), [("c", 4, "val"), ("d", 5, "test")])
def test_a_held_out_row_without_a_file_is_an_error(four, name, line, split):
    (four / "labels.csv").write_text(CLEAN)
    (four / f"{name}.pdb").unlink()
    with pytest.raises(UserError, match=f"line {line}: there is no file '{name}.pdb'"):
        len(sets_of(Proteins(four))[split])


def test_a_fault_in_the_table_is_shown_without_the_configs_line(four):
    (four / "labels.csv").write_text(CLEAN.replace("valid", "vaild"))
    with pytest.raises(UserError) as raised:
        load_datasets("configs/proteins/classify.py", data=four)
    assert str(raised.value) == f"{four}/labels.csv, line 4: the split is 'vaild'. Write train, valid or test."


def test_spaces_in_a_label_do_not_count_and_letter_case_does_with_a_warning(four, messages):
    (four / "labels.csv").write_text("file,label,split\na,A b,\nb,A\xa0b,\nc,A  b,\nd,a b,\n", encoding="utf-8")
    assert Proteins(four).label_names() == (["A b", "a b"], False)
    assert "'A b' and 'a b' are taken as two labels" in messages.text


def test_whatever_is_left_out_is_named_with_its_reason_each_time(four, messages):
    (four / "rna.pdb").write_text("ATOM      1  P     G A   1      50.193  51.190  50.534  1.00 99.85           P\n")
    (four / "cut.pdb.gz").write_bytes(b"\x1f\x8b\x08 cut")
    write_protein(four / "forgotten.pdb.txt")
    (four / "notes.zip").write_text("PK")
    (four / "labels.csv").write_text(CLEAN + "rna.pdb,1.1,train\ncut.pdb.gz,1.1,train\ngone.pdb,1.1,train\n")
    for _ in range(2):  # the second time from the cache
        assert len(Proteins(four).training) == 2
    reasons = (
        "rna.pdb has no protein residue",
        "cut.pdb.gz cannot be read",
        "no file 'gone.pdb'",
        "forgotten.pdb.txt has no row",
    )
    assert [messages.text.count(reason) for reason in (*reasons, "Reading ")] == [2, 2, 2, 2, 1]
    write_protein(four / "rna.pdb", residues=33)
    assert [len(each.pos) for each in Proteins(four).training] == [20, 33, 20]


def test_a_seeded_split_divides_each_class_alike_keeps_clusters_whole_and_stays_with_a_run(tmp_path):
    rows = [f"{write_protein(tmp_path / f'{n}/ranked_0.pdb', residues=3)},{n // 2 % 3},c{n // 2}" for n in range(122)]

    def split(rows, **arguments):
        (tmp_path / "labels.csv").write_text("\n".join(["file,label,cluster", *rows]))
        return labels_of(Proteins(tmp_path, **arguments))

    drawn = split(rows[:120])
    assert drawn == split(rows[:120][::-1]) != split(rows[:120], split_seed=1)
    assert [sorted(Counter(each.values()).values()) for each in drawn.values()] == [[32] * 3, [4] * 3, [4] * 3]
    clusters = [{int(name.split("/")[-2]) // 2 for name in each} for each in drawn.values()]
    assert sum(map(len, clusters)) == len(set.union(*clusters)) == 60
    quarter = split(rows[:120], training_share=0.25)
    assert (
        len(quarter["train"]) == 24
        and quarter["train"].keys() < drawn["train"].keys()
        and quarter["val"] == drawn["val"]
    )
    with options_in_force(Options({}, EarlierRun(split=Proteins(tmp_path).training.stored_split))):
        assert split(rows)["test"] == drawn["test"]
    assert split(rows)["test"] != drawn["test"]


@pytest.mark.parametrize("name", ["EnzymeCommission", "GeneOntology MF", "GeneOntology BP", "GeneOntology CC"])
def test_the_layouts_of_ec_and_go_give_what_the_authors_loaders_do(layouts, name):
    expected, (folder, *branch) = json.loads((layouts / "expected.json").read_text())[name], name.split()
    proteins = Proteins(layouts / folder, branch=branch[0] if branch else "MF")
    assert len(proteins.label_names()[0]) == expected["n_labels"] and proteins.label_names()[1]
    for split, dataset in zip(("train", "valid", "test"), sets_of(proteins).values(), strict=True):
        assert {each.name: [len(each.pos), sorted(each.y.tolist())] for each in dataset} == expected[split]
    for cutoff, count in expected["n_test_by_cutoff"].items():
        assert len(Proteins(layouts / folder, test_cutoff=float(cutoff)).test["test"]) == count


def test_the_layouts_of_folds_and_alphafold_give_what_the_authors_loaders_do(layouts):
    expected, proteins = json.loads((layouts / "expected.json").read_text()), Proteins(layouts / "fold3d")
    assert len(proteins.label_names()[0]) == 1195
    for split, dataset in sets_of(proteins).items():
        found = {each.name: [len(each.pos), int(each.y)] for each in dataset}
        assert found == expected["fold3d"][split.replace("val", "valid")]
    assert len(proteins.test) == 3
    unlabelled = sets_of(Proteins(layouts / "alphafold", labelled=False)).values()
    found = {each.name.rpartition("/")[2]: len(each.pos) for dataset in unlabelled for each in dataset}
    assert found == expected["alphafold"]


def test_downloads_are_checked_and_made_once(layouts, mirror, monkeypatch):
    archive = shutil.make_archive(mirror.folder / "fold3d", "zip", layouts, "fold3d")
    tar = shutil.copy(next((layouts / "alphafold").iterdir()), mirror.folder)
    human = {"official": "alphafold", "species": "Human", "labelled": False}
    for arguments in ({"official": "fold"}, human):
        with pytest.raises(UserError, match="MD5"):
            len(Proteins("download", **arguments).training)
    with open(archive, "rb") as first, open(tar, "rb") as second:
        monkeypatch.setitem(downloads.ZENODO, "fold", (1, hashlib.md5(first.read()).hexdigest()))
        monkeypatch.setitem(downloads.ALPHAFOLD, downloads.SPECIES["human"], hashlib.md5(second.read()).hexdigest())
    mirror.requests.clear()
    for _ in range(2):
        assert labels_of(Proteins("download", official="fold")) == labels_of(Proteins(layouts / "fold3d"))
        assert len(Proteins("download", **human).training) == 1
    assert len(mirror.requests) == 2


def test_pre_training_takes_structures_without_labels_and_none_that_a_classifier_holds_out(tmp_path):
    rows = [f"p{n},{'abc'[n % 3] * (n < 40)}" for n in range(43)]
    for n in range(46):
        write_protein(tmp_path / f"first/p{n}.pdb", residues=3)
    (tmp_path / "labels.csv").write_text("\n".join(["id,label", *rows]))

    def names(**arguments):
        return {name: {x.stem for x in each.entries} for name, each in sets_of(Proteins(tmp_path, **arguments)).items()}

    labelled, unlabelled = names(), names(labelled=False)
    assert unlabelled == {"train": labelled["train"] | {f"p{n}" for n in range(40, 46)}, "val": labelled["val"]}
    with options_in_force(Options({}, EarlierRun(split=Proteins(tmp_path).training.stored_split))):
        (tmp_path / "first").rename(tmp_path / "moved")
        assert names() == labelled


def test_a_chain_column_chooses_a_chain_and_test_rows_may_stand_alone(tmp_path, messages):
    first, second = (write_protein(tmp_path / "a.pdb", residues=n).read_text() for n in (5, 7))
    (tmp_path / "a.pdb").write_text(first + second.replace(" A ", " B "))
    (tmp_path / "labels.csv").write_text("pdb,Chain ID,label,split\na,B,x,test\na,A,y,test\na,C,y,test")
    proteins = Proteins(tmp_path)
    assert {(x.name, len(x.pos), x.labels) for x in proteins.test["test"]} == {
        ("a.pdb:A", 5, ("y",)),
        ("a.pdb:B", 7, ("x",)),
    }
    assert proteins.validation is None and "has no protein in chain C. Name one of its chains: A, B" in messages.text


def test_a_test_set_is_scored_without_the_training_files(layouts, tmp_path):
    shutil.copytree(layouts / "EnzymeCommission", tmp_path / "ec", ignore=lambda *_: ["train.zip"])
    assert len(Proteins(tmp_path / "ec").test["test"]) == len(Proteins(layouts / "EnzymeCommission").test["test"])
    with pytest.raises(UserError, match=r"train\.zip is missing"):
        len(Proteins(tmp_path / "ec").training)


def test_a_zip_counts_as_a_folder(four, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in four.rglob("*.pdb"):
            archive.write(path, path.relative_to(four))
        archive.writestr("__MACOSX/._a.pdb", "junk")
    shutil.rmtree(four)
    (tmp_path / "labels.csv").write_text(CLEAN.replace("sub/", ""))
    assert list(labels_of(Proteins(tmp_path))["train"]) == ["all.zip/a.pdb", "all.zip/sub/b.pdb"]
