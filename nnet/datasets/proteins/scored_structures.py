"""A structure file with a score in place of each residue's B-factor, for a viewer."""

from collections.abc import Sequence

from nnet.datasets.proteins.files import gemmi_structure, is_mmcif, kept_residues, residues_with_ca, unpacked

MAX_B_FACTOR = 100.0  # for a score of 1, as AlphaFold's confidence has it


def with_scores(content: bytes, only_chain: str, scores: Sequence[float]) -> tuple[str, str] | None:
    """Return the first model's text in the format that it had, and its extension. HDF5 gives None.

    `scores`, from 0 to 1, are those of the residues that the reader keeps. All other atoms get 0.
    """
    content = unpacked(content)
    if content.startswith(b"\x89HDF"):
        return None
    structure = gemmi_structure(content)
    del structure[1:]
    for site in structure[0].all():
        site.atom.b_iso = 0
    residues = [residue for _, residue in residues_with_ca(structure)]
    for kept, score in zip(kept_residues(content, only_chain), scores, strict=True):
        for atom in residues[kept.place]:
            atom.b_iso = round(MAX_B_FACTOR * float(score), 2)
    if is_mmcif(content):
        return structure.make_mmcif_document().as_string(), ".cif"
    return structure.make_pdb_string(), ".pdb"
