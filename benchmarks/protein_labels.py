"""Write a table of labels that are computed from the CA traces of the CATH domains, for regress.py and residues.py.

`contact_order` is the mean of j - i over the pairs under 8 Å with j - i >= 3, divided by the length.
`secondary_structure` is biotite's P-SEA assignment (Labesse et al. 1997): a for helix, b for strand and c for coil.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from biotite.structure import AtomArray, annotate_sse
from scipy.spatial import KDTree
from timing import outside_data

import nnet
from nnet.datasets.proteins.files import read_file, residue_names


def contact_order(positions: np.ndarray) -> float:
    first, second = KDTree(positions).query_pairs(8.0, output_type="ndarray").T
    apart = np.abs(first - second)
    return float(apart[apart >= 3].mean() / len(positions))


def secondary_structure(path: Path, positions: np.ndarray) -> str:
    atoms = AtomArray(len(positions))
    atoms.coord = positions
    atoms.atom_name[:] = "CA"
    atoms.res_name[:] = "ALA"
    numbers = [int(number.rstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ")) for _, number in residue_names(read_file(path))]
    atoms.res_id = np.cumsum(np.diff(numbers, prepend=0).clip(1, 2))  # a gap in the numbers breaks the chain
    return "".join(annotate_sse(atoms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the CSV file to write")
    folder = outside_data("data/proteins/cath")
    with (folder / "labels.csv").open() as source, parser.parse_args().table.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "split", "contact_order", "secondary_structure"])
        for row in csv.DictReader(source):
            path = folder / row["file"]
            positions = nnet.datasets.read_protein(path).pos.numpy()
            table.writerow([path, row["split"], contact_order(positions), secondary_structure(path, positions)])


if __name__ == "__main__":
    main()
