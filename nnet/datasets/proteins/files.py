"""Structure files as one point per residue: PDB, mmCIF, and the HDF5 of the fold data set."""

import gzip
import io
import re
import zlib
from collections.abc import Hashable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gemmi
import numpy as np
import torch
from torch_geometric.data import Data

from nnet.errors import UserError, first_line

# In the order of GearNet's residue types. Any other residue, selenomethionine too, has the type after the last.
NAMES = "GLY ALA SER PRO VAL THR CYS ILE LEU ASN ASP GLN LYS GLU MET HIS PHE ARG TYR TRP".split()  # noqa: SIM905
LETTERS = "GASPVTCILNDQKEMHFRYWX"
RESIDUE = np.dtype([("pos", "<f4", 3), ("chain", "<u4"), ("type", "u1"), ("letter", "S1")])
MAX_BYTES = 2**31  # unpacked; the largest entries of the PDB have a few hundred million
_MAX_HELD_BYTES = 2**26  # a gzip that unpacks to more is measured first
_TYPES = {name: number for number, name in enumerate(NAMES)}
# What AMBER and CHARMM call the states of a residue.
_STATES = {"CYX": "CYS", "CYM": "CYS", "ASH": "ASP", "GLH": "GLU", "LYN": "LYS"}
_STATES |= dict.fromkeys(("HID", "HIE", "HIP", "HSD", "HSE", "HSP"), "HIS")
_GZIP = b"\x1f\x8b"
_MMCIF = re.compile(rb"(?:\s*+#.*+)*+\s*+data_", re.IGNORECASE)
# gemmi takes what stands in a PDB field's columns up to the first odd character. This finds each word CA, except in the
# lines that are laid out as the standard says, so that only the others need a closer look.
_UNUSUAL_CA = re.compile(
    rb"CA (?!(?<=\n(?:ATOM  |HETATM).{7}CA ).{6}[^*\n]{4}.{4}"
    + 3 * rb"[ 0-9-][ 0-9-][ 0-9-][0-9]\.[0-9][0-9][0-9]"
    + rb")(?<![A-Z]CA )(?<!\nANISOU.{7}CA ).*"
)
_ALPHA_CARBON = re.compile(rb"\s*(ATOM|HETATM).{1,12}?CA\s(?! *CA\b)")  # and not a calcium ion
_COORDINATE = re.compile(rb" *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *")


class AlphaCarbon(NamedTuple):
    chain: str
    segment: str
    residue_id: tuple[int, str]  # its number in the file, and any insertion code
    residue: str
    position: list[float]


def read_protein(path: str | Path) -> Data:
    """Read a PDB or mmCIF file as one point per residue.

    The residues are the amino acids of the first model that have an alpha carbon (CA), in the order of the file. Of
    alternative locations, the first counts. The format is told from the content, and the file may be gzipped.

    Args:
        path: The structure file.

    Returns:
        A torch-geometric `Data`. `sequence` has one letter per residue. `pos` has the positions of the alpha
        carbons, [residues, 3], in Å. `residue_type` is 0 to 19 for the standard amino acids, in GearNet's order,
        and 20 for any other. `chain` is the number of each residue's chain. `origin` is the path.

    Example:
        ```python
        protein = nnet.datasets.read_protein("1crn.pdb")
        print(protein.sequence, protein.pos.shape)
        ```
    """
    try:
        return to_sample(parse_residues(read_file(Path(path).expanduser())), origin=str(path))
    except UserError as error:
        raise UserError(f"{path} {error}") from None


def to_sample(residues: np.ndarray, **fields: object) -> Data:
    return Data(
        sequence=residues["letter"].tobytes().decode(),
        pos=torch.from_numpy(residues["pos"].copy()),
        residue_type=torch.from_numpy(residues["type"].astype(np.int64)),
        chain=torch.from_numpy(residues["chain"].astype(np.int64)),
        **fields,
    )


def read_file(path: Path) -> bytes:
    """Return a file's content, unpacked if it is gzipped."""
    try:
        refuse_oversized(path.stat().st_size)
        with path.open("rb") as file:
            return _unpacked(file) if file.seekable() and file.peek(2).startswith(_GZIP) else file.read()
    except OSError as error:
        raise UserError(f"cannot be read ({error.strerror}). Check the path and its permissions.") from None


def refuse_oversized(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"holds over {MAX_BYTES / 2**30:g} GiB, the most that is read. Split it.")


class KeptResidue(NamedTuple):
    place: int  # among the file's residues that have an atom named CA
    carbon: AlphaCarbon
    chain_number: int
    kind: tuple[int, str]  # its type and its letter


def kept_residues(content: bytes, only_chain: str = "") -> list[KeptResidue]:
    """Return the residues that the reader takes. An error's message is meant to follow the file's name."""
    kept = []
    names: dict[str, None] = {}  # of the chains, in order
    previous = None
    # By chain and segment: the number of the chain that is being read, and the ids of its residues so far.
    chains: dict[tuple[str, str], tuple[int, set[Hashable]]] = {}
    numbers = count()
    try:
        for place, carbon in enumerate(_alpha_carbons(content)):
            chain, segment, residue_id, name, _ = carbon
            kind = _amino_acid(name)
            # A calcium ion has an atom named CA too. Of alternative residues with one id, the first counts.
            if kind is None or (chain, segment, residue_id) == previous:
                continue
            names[chain] = None
            previous = chain, segment, residue_id
            # Residue numbers that start again begin a new chain.
            if (chain, segment) not in chains or residue_id in chains[chain, segment][1]:
                chains[chain, segment] = next(numbers), set()
            chain_number, seen = chains[chain, segment]
            seen.add(residue_id)
            if not (only_chain and chain.strip()) or chain == only_chain:
                kept.append(KeptResidue(place, carbon, chain_number, kind))
    except UserError:
        raise
    except (RuntimeError, ValueError, OSError, LookupError) as error:
        raise UserError(f"cannot be read ({first_line(error)}). Give a whole PDB or mmCIF file.") from None
    if names and not kept:
        raise UserError(f"has no protein in chain {only_chain}. Name one of its chains: {', '.join(names)}.")
    if not kept:
        raise UserError("has no protein residue with a CA atom. Give a PDB or mmCIF file of a protein.")
    return kept


def parse_residues(content: bytes, only_chain: str = "") -> np.ndarray:
    """Return an array of `RESIDUE`. An error's message is meant to follow the file's name."""
    rows = [(carbon.position, chain, *kind) for _, carbon, chain, kind in kept_residues(content, only_chain)]
    residues = np.array(rows, dtype=RESIDUE)
    if not np.isfinite(residues["pos"]).all():
        raise UserError("has a coordinate that is not a finite number. Correct the file.")
    return residues


def residue_names(content: bytes, only_chain: str = "") -> list[tuple[str, str]]:
    """Return each residue's chain, and its number with any insertion code, as the file has them."""
    carbons = [each.carbon for each in kept_residues(content, only_chain)]
    return [(each.chain.strip(), "".join(map(str, each.residue_id)).strip().upper()) for each in carbons]


@cache
def _amino_acid(name: str) -> tuple[int, str] | None:
    """Return a residue's type and letter, or None if it is no amino acid."""
    name = _STATES.get(name, name)
    kind = gemmi.find_tabulated_residue(name)
    if kind is None or not kind.is_amino_acid():
        return None
    return _TYPES.get(name, len(NAMES)), kind.one_letter_code.upper().strip() or "X"


def unpacked(content: bytes) -> bytes:
    """Undo gzip, and drop a byte-order mark."""
    return (_unpacked(io.BytesIO(content)) if content.startswith(_GZIP) else content).removeprefix(b"\xef\xbb\xbf")


def _alpha_carbons(content: bytes) -> Iterator[AlphaCarbon]:
    content = unpacked(content)
    if content.startswith(b"PK\x03\x04") or content[257:262] == b"ustar":
        raise UserError("is an archive, or a damaged one, and not one structure. Unpack it.")
    return _of_hdf5(content) if content.startswith(b"\x89HDF") else _of_text(content)


def _unpacked(packed: BinaryIO) -> bytes:
    try:
        with gzip.GzipFile(fileobj=packed) as file:
            pieces = []
            while file.tell() < _MAX_HELD_BYTES:
                pieces.append(file.read(2**20))
                if not pieces[-1]:
                    return b"".join(pieces)
            # A gzip ends with its size, modulo 4 GiB. That of a cut file is noise, so its start must bear it out.
            position = packed.tell()
            estimate = file.tell() * packed.seek(-4, io.SEEK_END) // position
            refuse_oversized(min(int.from_bytes(packed.read(4), "little"), 2 * estimate))
            packed.seek(position)
            while file.read(2**20):
                refuse_oversized(file.tell())
            size = file.tell()
            file.seek(0)
            return file.read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"cannot be read ({first_line(error)}). Give a whole PDB or mmCIF file.") from None


def _check_columns(content: bytes) -> None:
    """Refuse a PDB file with a CA atom, in its first model, that gemmi would misread or pass over."""
    for match in _UNUSUAL_CA.finditer(content):
        start = content.rfind(b"\n", 0, match.start()) + 1
        line = content[start : match.end()]
        if _ALPHA_CARBON.match(line) and not _is_aligned(line):
            if content.find(b"\nEND", 0, start) >= 0:
                return
            number = content.count(b"\n", 0, start) + 1
            raise UserError(
                f"has a malformed atom on line {number}: '{line[:60].decode(errors='replace').rstrip()}'. A PDB line "
                "has the residue's number in columns 23 to 26, and x, y and z, with decimal points, in columns 31 to "
                "54. Correct it, or save the structure as mmCIF."
            )


def _is_aligned(line: bytes) -> bool:
    """Whether an atom's fields lie within their columns, whatever their numbers of decimals."""
    return (
        line.startswith((b"ATOM", b"HETATM"))
        and len(line) >= 54
        and line[17:20].isalnum()  # the residue's name
        and b"*" not in line[22:26]
        and line[29:30] == b" "
        and all(_COORDINATE.fullmatch(line[start : start + 8]) for start in (30, 38, 46))
        and (line[54:55] in (b"", b" ") or line[50:51] == b".")  # z has not run on into the occupancy
    )


def is_mmcif(content: bytes) -> bool:
    return bool(_MMCIF.match(content))


def gemmi_structure(content: bytes) -> Any:
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if is_mmcif(content):
        return gemmi.make_structure_from_block(gemmi.cif.read_string(content)[0])
    _check_columns(content)
    # Old entries have their own notes where the element and charge now are.
    return gemmi.read_pdb_string(content, max_line_length=76, split_chain_on_ter=True)


def residues_with_ca(structure: Any) -> Iterator[tuple[str, Any]]:
    """Yield those of the first model, each with its chain's name."""
    for chain in structure[0] if len(structure) else ():
        name = chain.name
        yield from ((name, residue) for residue in chain if residue.find_atom("CA", "*"))


def _of_text(content: bytes) -> Iterator[AlphaCarbon]:
    for chain, residue in residues_with_ca(gemmi_structure(content)):
        same, seqid = residue["CA"], residue.seqid
        if len(same) > 1 and not any(each.has_altloc() for each in same):
            raise UserError(f"has residue {seqid} twice in chain '{chain}'. Give each chain its own letter.")
        yield AlphaCarbon(chain, residue.segment, (seqid.num, seqid.icode), residue.name, same[0].pos.tolist())


def _of_hdf5(content: bytes) -> Iterator[AlphaCarbon]:
    """The format of Hermosilla et al. As GearNet's authors do, take a file for one chain."""
    import h5py

    with h5py.File(io.BytesIO(content)) as file:
        chosen = np.char.strip(file["atom_names"][()].astype(str)) == "CA"
        residue_ids = file["atom_residue_id"][()][chosen]
        names = file["atom_residue_names"][()][chosen].astype(str)
        for residue_id, name, position in zip(residue_ids, names, file["atom_pos"][0][chosen], strict=True):
            yield AlphaCarbon("", "", (residue_id, ""), name.strip(), position.tolist())
