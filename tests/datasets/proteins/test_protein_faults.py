"""Generated protein files that are misaligned, oversized, linked, renamed or mutated: the right values or an error."""

import gzip
import io
import random
import tarfile
import tracemalloc
import zipfile

import pytest
import torch
from mutations import HARMFUL, HARMLESS
from permissions import as_an_ordinary_user
from proteins import write_protein

from nnet import UserError
from nnet.datasets import Proteins, read_protein
from nnet.datasets.proteins import cache, downloads, files
from nnet.datasets.proteins.entries import EntryReader, find_entries
from nnet.options import EarlierRun, Options, options_in_force

LINE = "ATOM      2  CA  GLY A   2       2.313  -0.013   0.064  1.00 20.00           C\n"
FIRST = LINE.replace("   2    ", "   1    ")


@pytest.mark.parametrize(
    "line",
    [
        LINE[:30] + " " + LINE[30:],
        LINE[:46] + " " + LINE[46:],
        LINE.replace("      2  CA", "  100002  CA"),
        " " + LINE,
        LINE[:5] + LINE[6:],
        LINE.replace("   2.313", "********"),
        LINE.replace("   2.313", "-1002.313"),
        LINE.replace("   2.313", "        "),
        LINE.replace("   2.313", "     nan"),
        LINE.replace("A   2", "A****"),
        LINE.replace(".", ","),
        LINE[:52] + "\n",
        " ".join(LINE.split()) + "\n",
    ],
)
def test_a_pdb_line_outside_its_columns_is_refused_with_its_number(tmp_path, line):
    (tmp_path / "a.pdb").write_text("TITLE\n" + FIRST + line)
    with pytest.raises(UserError, match=r"a\.pdb has a malformed atom on line 3"):
        read_protein(tmp_path / "a.pdb")


@pytest.mark.parametrize(
    ("line", "position"),
    [
        (LINE.replace("   2.313", "12002.31"), [12002.31, -0.013, 0.064]),
        (LINE.replace("  -0.013   0.064", "   -.013 0.064  "), [2.313, -0.013, 0.064]),
        (LINE.replace("ATOM      2", "ATOM 100002"), [2.313, -0.013, 0.064]),
        (LINE + LINE.replace("CA  GLY", "O   HOH").replace("   2.313", "********"), [2.313, -0.013, 0.064]),
        (LINE + "ENDMDL\nMODEL        2\n" + LINE.replace("   2.313", "********"), [2.313, -0.013, 0.064]),
    ],
)
def test_other_spellings_of_a_number_and_faults_in_unused_atoms_do_no_harm(tmp_path, line, position):
    (tmp_path / "a.pdb").write_text(FIRST + line)
    assert read_protein(tmp_path / "a.pdb").pos[1].tolist() == pytest.approx(position)


@pytest.mark.parametrize("number", ["2,313", "*****", "?"])
def test_an_mmcif_coordinate_that_is_no_number_is_refused(tmp_path, number):
    block = files.gemmi.read_pdb_string(LINE).make_mmcif_document().as_string()
    (tmp_path / "a.cif").write_text(block.replace("2.313", number))
    with pytest.raises(UserError, match=r"a\.cif has a coordinate that is not a finite number"):
        read_protein(tmp_path / "a.cif")


def test_a_cache_of_the_first_format_is_not_trusted(tmp_path, monkeypatch, messages):
    for name in "abc":
        (tmp_path / f"{name}.pdb").write_text(LINE[:30] + " " + LINE[30:])
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT", 1)
        patch.setattr(files, "_check_columns", lambda _: None)
        assert len(Proteins(tmp_path, labelled=False).training) == 2
    with pytest.raises(UserError, match="malformed atom on line 1"):
        len(Proteins(tmp_path, labelled=False).training)


@pytest.mark.parametrize("name", ["a.pdb", "a.pdb.gz", "parts.pdb.gz", "a.zip", "a.tar", "gzipped.tar"])
def test_an_oversized_file_is_refused_in_little_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_BYTES", 2**24)
    monkeypatch.setattr(files, "_MAX_HELD_BYTES", 2**16)
    content, path = bytes(2**24 + 1), tmp_path / name
    if name == "a.zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.pdb", content)
    elif name.endswith(".tar"):
        content = content if name == "a.tar" else gzip.compress(content)
        with tarfile.open(path, "w") as archive:
            member = tarfile.TarInfo("a.pdb")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    elif name == "parts.pdb.gz":  # its last four bytes give the size of one part
        path.write_bytes(17 * gzip.compress(bytes(2**20)))
    else:
        path.write_bytes(content if name == "a.pdb" else gzip.compress(content))
    tracemalloc.start()
    try:
        with EntryReader() as reader, pytest.raises(UserError, match="the most that is read"):
            files.parse_residues(reader.read(*find_entries(path)))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_large_gzip_within_the_limit_is_read_and_a_cut_one_is_called_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_HELD_BYTES", 100)
    path = write_protein(tmp_path / "a.pdb", residues=500)
    expected, packed = read_protein(path), gzip.compress(path.read_bytes())
    path.write_bytes(packed)
    assert torch.equal(read_protein(path).pos, expected.pos)
    path.write_bytes(packed[:-200] + b"\xff" * 4)
    with pytest.raises(UserError, match="Give a whole PDB"):
        read_protein(path)


@pytest.mark.parametrize("pattern", ["", "**", "**/*.pdb"])
def test_links_list_each_file_once(tmp_path, pattern):
    folder = tmp_path / "data"
    real = {write_protein(folder / name) for name in ("a.pdb", "sub/b.pdb")} | {write_protein(tmp_path / "far/c.pdb")}
    links = {"all": ".", "again": ".", "sub/up": "..", "alias": "sub", "0.pdb": "a.pdb", "x": "../far", "y": "../far"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert sorted(entry.path.resolve() for entry in find_entries(folder / pattern)) == sorted(real)


def test_a_row_may_name_a_link_and_a_link_upwards_is_not_followed(tmp_path):
    write_protein(tmp_path / "elsewhere/c.pdb")
    folder = write_protein(tmp_path / "data/sub/a.pdb").parent.parent
    write_protein(folder / "sub/b.pdb")
    for name, target in {"a.pdb": "sub/a.pdb", "other.pdb": "sub/b.pdb", "alias": "sub", "up": ".."}.items():
        (folder / name).symlink_to(target)
    assert [entry.name for entry in find_entries(folder)] == ["sub/a.pdb", "sub/b.pdb"]
    (folder / "labels.csv").write_text("file,label,split\na,x,test\nother,y,test")
    assert [each.name for each in Proteins(folder).test["test"]] == ["a.pdb", "other.pdb"]


def test_members_named_with_two_dots_are_read_and_nothing_is_unpacked(tmp_path):
    (tmp_path / "data").mkdir()
    with zipfile.ZipFile(tmp_path / "data/a.zip", "w") as packed, tarfile.open(tmp_path / "data/a.tar", "w") as tar:
        for name in ("../a.pdb", "x/../b.pdb", "../.hidden.pdb"):
            packed.writestr(name, LINE)
            member = tarfile.TarInfo(name)
            member.size = len(LINE)
            tar.addfile(member, io.BytesIO(LINE.encode()))
    proteins = Proteins(tmp_path / "data", labelled=False)
    names = {each.name for dataset in (proteins.training, proteins.validation) for each in dataset}
    assert names == {f"a.{kind}/{name}" for kind in ("zip", "tar") for name in ("../a.pdb", "x/../b.pdb")}
    assert not list(tmp_path.rglob("*.pdb"))


def test_an_unreadable_folder_is_named(messages):
    with as_an_ordinary_user() as folder:
        write_protein(folder / "a.pdb")
        write_protein(folder / "sub/b.pdb").parent.chmod(0)
        assert len(find_entries(folder)) == 1 and "sub cannot be read (Permission denied)" in messages.text
        with pytest.raises(UserError, match=r"sub.* cannot be read \(Permission denied\)"):
            Proteins(folder / "sub").label_names()


IDENTITIES = "PDB-chain,<30%,<40%,<50%,<70%,<95%\n1AAA-A,0,0,1,1,1\n2BBB-A,1,1,1,1,1\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (IDENTITIES, None),
        ("\ufeff" + IDENTITIES.replace(",", ";").replace("\n", "\r\n"), None),
        ("Test chains\n\n" + IDENTITIES.replace(",", "\t"), None),
        ('"' + IDENTITIES.strip().replace(",", '","').replace("\n", '"\n"') + '"', None),
        (",<40%,PDB-chain,<30%\n0,1.0,1AAA-A,0.0\n1,1.0,2BBB-A,1.0", None),
        ("", "has no header"),
        (IDENTITIES.partition("\n")[2], "has no header"),
        (IDENTITIES.partition("\n")[0], "has no row for 2 test chains"),
        (IDENTITIES.replace("A,0", "A,no"), "line 2: .* 0 or 1 under <30%"),
    ],
)
def test_the_cutoff_of_ec_is_applied_or_refused_however_its_table_was_saved(tmp_path, text, message):
    for chain in ("1AAA-A", "2BBB-A"):
        write_protein(tmp_path / f"test/{chain}_1.pdb")
    (tmp_path / "nrPDB-EC_annot.tsv").write_text("### EC\n1.1\n### PDB-chain\tEC\n1AAA-A\t1.1\n2BBB-A\t1.1\n")
    (tmp_path / "nrPDB-EC_test.csv").write_bytes(text.encode())
    if message:
        with pytest.raises(UserError, match=rf"nrPDB-EC_test\.csv,? {message}"):
            len(Proteins(tmp_path, test_cutoff=0.3).test["test"])
    else:
        assert [each.name for each in Proteins(tmp_path, test_cutoff=0.3).test["test"]] == ["2BBB-A_1.pdb"]


def test_a_held_out_domain_without_a_file_is_an_error(tmp_path):
    write_protein(tmp_path / "valid/d1.pdb")
    (tmp_path / "class_map.txt").write_text("a.1 0")
    for name in ("train", "valid", "test_fold", "test_family", "test_superfamily"):
        (tmp_path / f"{name}.txt").write_text("d1 a.1\nd2 a.1")
    with pytest.raises(UserError, match=r"valid\.txt lists 1 domains that have no file, such as d2"):
        len(Proteins(tmp_path).validation)


def test_a_zip_that_was_put_in_the_cache_is_used_if_it_holds_the_data_set(mirror, tmp_path, messages):
    with pytest.raises(UserError, match=f"yourself to {tmp_path}/cache/proteins/fold3d.zip"):
        downloads.downloaded_layout("fold")
    with zipfile.ZipFile(tmp_path / "cache/proteins/fold3d.zip", "w") as archive:
        archive.writestr("README", "")
    with pytest.raises(UserError, match=r"has no fold3d/class_map\.txt"):
        downloads.downloaded_layout("fold")
    with zipfile.ZipFile(tmp_path / "cache/proteins/fold3d.zip", "w") as archive:
        archive.writestr("fold3d/class_map.txt", "a.1 0")
    assert (downloads.downloaded_layout("fold") / "class_map.txt").is_file() and len(mirror.requests) == 1
    assert "MD5" in messages.text


def write_numbered(folder, seeds, splits=()):
    for number, seed in enumerate(seeds):
        write_protein(folder / f"p{number}.pdb", residues=12, seed=seed)
    rows = [f"p{number},x,{splits[number] if splits else ''}" for number in range(len(seeds))]
    (folder / "labels.csv").write_text("\n".join(["file,label,split", *rows]))


def held_out(folder, earlier=None, **arguments):
    with options_in_force(Options({}, EarlierRun(split=earlier))):
        proteins = Proteins(folder, **arguments)
    return [sorted(each.sequence for each in dataset) for dataset in (proteins.validation, *proteins.test.values())]


def test_a_run_finds_its_held_out_proteins_under_other_names(tmp_path, messages):
    write_numbered(tmp_path, range(30))
    stored, before = Proteins(tmp_path).training.stored_split, held_out(tmp_path)
    names_only = {key: stored[key] for key in ("seed", "sets")}
    assert held_out(tmp_path, stored) == held_out(tmp_path, names_only) == before
    write_numbered(tmp_path, range(34, -1, -1))
    assert held_out(tmp_path, stored) == before != held_out(tmp_path) and not messages.warnings
    held_out(tmp_path, stored, split_seed=1)
    assert "the run did not hold out" in messages.text


def test_a_held_out_file_that_now_has_a_training_chain_is_not_scored(tmp_path, messages):
    write_numbered(tmp_path, range(30))
    proteins = Proteins(tmp_path)
    stored, (val, test), lost = proteins.training.stored_split, held_out(tmp_path), proteins.validation[0]
    proteins.validation.entries[0].path.write_text(proteins.training.entries[0].path.read_text())
    moved = proteins.validation.entries[1].path
    moved.write_text("".join(f"{line[:46]}   1.000{line[54:]}" for line in moved.read_text().splitlines(True)))
    assert held_out(tmp_path, stored) == [[each for each in val if each != lost.sequence], test]
    assert "1 of the run's 3 val proteins are not among these files" in messages.text
    assert f"did not hold out 1 of these 2 proteins, such as {moved}" in messages.text


def test_a_stated_split_that_has_changed_is_warned_of(tmp_path, messages):
    write_numbered(tmp_path, range(3), ["train", "train", "valid"])
    stored = Proteins(tmp_path).training.stored_split
    held_out(tmp_path, stored)
    assert not messages.warnings
    write_numbered(tmp_path, [2, 1, 0], ["train", "train", "valid"])
    held_out(tmp_path, stored)
    assert "did not hold out 1 of these 1 proteins" in messages.text


def _slip(text, draw):
    """Add or lose one space."""
    place = draw.choice([number for number, letter in enumerate(text) if letter == " "])
    return text[:place] + draw.choice(["", "  "]) + text[place + 1 :]


def _decimal_comma(text, draw):
    place = draw.choice([number for number, letter in enumerate(text) if letter == "."])
    return f"{text[:place]},{text[place + 1 :]}"


def test_a_mutated_pdb_file_gives_its_residues_or_an_error(tmp_path):
    def residues():
        protein = read_protein(path)
        return list(zip(protein.sequence, protein.pos.tolist(), strict=True))

    draw, path = random.Random(0), write_protein(tmp_path / "a.pdb", residues=12)
    text, original = path.read_text(), residues()
    harmful = HARMFUL | {"a space": _slip, "a decimal comma": _decimal_comma}
    for kind, mutate in [*HARMLESS.items(), *draw.choices(list(harmful.items()), k=1500)]:
        mutated = mutate(text, draw)
        path.write_bytes(mutated.encode())
        try:
            found = residues()
        except UserError as error:
            assert kind in harmful and str(path) in str(error), mutated
            continue
        if kind in ("cut", "a line lost"):  # what is left is a valid, shorter file
            assert all(each in original for each in found) and len(found) >= mutated.count("  1.00"), mutated
        else:
            assert found == original, mutated


@pytest.mark.parametrize("cell", ["{};{}", "\"['{}', '{}']\""])
def test_a_mutated_table_gives_its_labels_or_a_message(tmp_path, messages, cell):
    def rows():
        proteins = Proteins(tmp_path)
        sets = {"train": proteins.training, "val": proteins.validation, **proteins.test}
        return {(split, x.name, x.labels) for split, dataset in sets.items() if dataset for x in dataset.entries}

    lines = ["file,labels,split"]
    for number, split in enumerate(["train", "valid", "test"] * 3):
        write_protein(tmp_path / f"p{number}.pdb", residues=3)
        lines.append(f"p{number}.pdb,{cell.format('abc'[number % 3], 'xy'[number % 2])},{split}")
    draw, path, text = random.Random(0), tmp_path / "labels.csv", "\n".join(lines) + "\n"
    path.write_text(text)
    original = rows()

    def lose_a_mark(text, draw):
        place = draw.choice([number for number, letter in enumerate(text) if letter in ",\"'[]\n"])
        return text[:place] + text[place + 1 :]

    harmful = {kind: mutate for kind, mutate in HARMFUL.items() if kind != "an overflow"} | {"a mark": lose_a_mark}
    for kind, mutate in [*HARMLESS.items(), *draw.choices(list(harmful.items()), k=200)]:
        mutated = mutate(text, draw)
        path.write_bytes(mutated.encode())
        messages.warnings.clear()
        try:
            found = rows()
        except UserError as error:
            assert kind in harmful and str(tmp_path) in str(error), mutated
            continue
        assert found == original or (kind in harmful and messages.warnings), mutated
        assert found <= original or kind == "cut", mutated  # without its last rows, a table has a split drawn
