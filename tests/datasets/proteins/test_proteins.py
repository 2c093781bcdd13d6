import gzip
import json

import numpy as np
import pytest
from proteins import write_protein

from nnet import UserError
from nnet.datasets import read_protein


@pytest.fixture
def awkward(outside):
    return outside / "data/proteins/awkward"


@pytest.mark.parametrize(
    "resave",
    [bytes, gzip.compress, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n\r\n"],
)
def test_every_awkward_file_gives_its_expected_residues_whatever_its_name(awkward, tmp_path, resave):
    for name, expected in json.loads((awkward / "expected.json").read_text()).items():
        content = (awkward / name).read_bytes()
        (path := tmp_path / "d1abca_").write_bytes(
            resave(gzip.decompress(content) if name.endswith(".gz") else content)
        )
        if not expected["n_residues"]:
            with pytest.raises(UserError, match="d1abca_ has no protein residue"):
                read_protein(path)
            continue
        protein, chains = read_protein(path), expected["chains"].values()
        assert protein.sequence == "".join(chain["sequence"] for chain in chains), name
        assert protein.chain.bincount().tolist() == [chain["n_residues"] for chain in chains]
        assert (protein.residue_type == 20).sum() == len(expected["nonstandard"])
        found = [protein.pos[0], protein.pos[-1], protein.pos.mean(dim=0)]
        np.testing.assert_allclose(found, [expected[f"{key}_ca"] for key in ("first", "last", "mean")], atol=1e-4)


@pytest.mark.parametrize("content", [None, b"", b"\x1f\x8b\x08 cut", b"data_x\nloop_\n_a\n_b\n1", b"\x00\xff" * 99])
def test_a_file_that_is_absent_or_no_protein_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "a.pdb").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.pdb"):
        read_protein(tmp_path / "a.pdb")


def test_files_of_simulations_keep_every_residue_and_chain(tmp_path):
    path = write_protein(tmp_path / "a.pdb")
    sequence, text = read_protein(path).sequence, path.read_text().replace(" A ", "   ")
    text = text.replace("ALA", "HIE").replace("GLY", "CYX")
    segments = ["".join(f"{line[:72]}{name}{line[76:]}\n" for line in text.splitlines()) for name in ("PROA", "PROB")]
    for dimer in ("".join(segments), f"{text}TER\n{text}"):
        path.write_text(dimer)
        protein = read_protein(path)
        assert protein.sequence == 2 * sequence.replace("A", "H").replace("G", "C")
        assert protein.chain.tolist() == [0] * 20 + [1] * 20 and protein.residue_type.max() < 20
    path.write_text(2 * text)
    with pytest.raises(UserError, match="has residue 1 twice"):
        read_protein(path)
