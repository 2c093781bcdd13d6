"""PDB and mmCIF files as one point per residue."""

import gzip
import re
from pathlib import Path

import gemmi
import numpy as np
import torch
from torch_geometric.data import Data

from nnet.errors import UserError, first_line

# In the order of GearNet's residue types. Any other residue, selenomethionine too, has the type after the last.
RESIDUES = "GLY ALA SER PRO VAL THR CYS ILE LEU ASN ASP GLN LYS GLU MET HIS PHE ARG TYR TRP".split()  # noqa: SIM905
_TYPES = {name: number for number, name in enumerate(RESIDUES)}
_MMCIF = re.compile(rb"(\s*#.*\n)*\s*data_", re.IGNORECASE)
MOST_BYTES = 2**31  # unpacked; the largest entries of the PDB have a few hundred million


def read_protein(path: str | Path) -> Data:
    """Return the amino acids of a file's first model that have a CA, in file order.

    The `Data` has `sequence`, and per residue `pos` in Å, `residue_type` and a number for its `chain`.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            content = (gzip.GzipFile(fileobj=file) if is_packed else file).read(MOST_BYTES + 1)
    except (OSError, EOFError) as error:
        raise UserError(f"{path}: cannot be read ({first_line(error)}). Check the path, or copy it again.") from None
    return parse_protein(content, str(path))


def parse_protein(content: bytes, origin: str) -> Data:
    if len(content) > MOST_BYTES:
        raise UserError(f"{origin} is over {MOST_BYTES // 2**30} GiB, the most that is read. Split it.")
    content = content.removeprefix(b"\xef\xbb\xbf")
    try:
        if _MMCIF.match(content):
            structure = gemmi.make_structure_from_block(gemmi.cif.read_string(content)[0])
        else:  # old entries have their own notes where the element and charge now are
            structure = gemmi.read_pdb_string(content.replace(b"\r", b"\n"), max_line_length=72)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{origin}: cannot be read ({first_line(error)}). Give a whole PDB or mmCIF file.") from None

    letters, positions, types, chains = [], [], [], []
    chain_numbers, seen = dict[str, int](), set[tuple[str, int | None, str]]()
    for chain in structure[0] if len(structure) else ():
        for residue in chain:
            kind, place = (
                gemmi.find_tabulated_residue(residue.name),
                (chain.name, residue.seqid.num, residue.seqid.icode),
            )
            # A calcium ion has an atom named CA too. Of alternatives at one place, the first counts.
            if kind is None or not kind.is_amino_acid() or place in seen or not (atom := residue.find_atom("CA", "*")):
                continue
            seen.add(place)
            letters.append(kind.one_letter_code.upper().strip() or "X")
            positions.append(atom.pos.tolist())
            types.append(_TYPES.get(residue.name, len(RESIDUES)))
            chains.append(chain_numbers.setdefault(chain.name, len(chain_numbers)))
    if not letters:
        raise UserError(f"{origin} has no protein residue with a CA atom. Give a PDB or mmCIF file of a protein.")
    if not np.isfinite(positions).all():
        raise UserError(f"{origin}: a coordinate is not finite. Correct the file.")
    pos = torch.from_numpy(np.array(positions, dtype=np.float32))
    return Data(
        sequence="".join(letters), pos=pos, residue_type=torch.tensor(types), chain=torch.tensor(chains), origin=origin
    )
