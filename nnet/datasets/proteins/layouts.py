"""The layouts of EC and GO (Gligorijević et al. 2021) and of the fold data set (Hermosilla et al. 2021)."""

import csv
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from nnet.datasets.proteins.entries import Entry, find_entries
from nnet.datasets.proteins.label_table import read_text
from nnet.datasets.proteins.manifest import Manifest
from nnet.datasets.tables import TableReader
from nnet.errors import UserError, first_line

# The folder that each archive unpacks to, and the file by which the layout is recognised.
LAYOUTS = {
    "ec": ("EnzymeCommission", "nrPDB-EC_annot.tsv"),
    "go": ("GeneOntology", "nrPDB-GO_annot.tsv"),
    "fold": ("fold3d", "class_map.txt"),
}
BRANCHES = ("MF", "BP", "CC")
TEST_CUTOFFS = (0.3, 0.4, 0.5, 0.7, 0.95)  # of a test chain's sequence identity to the training set
_FILES = {"train": "train", "val": "valid", "test": "test"}
_FOLD_FILES = {"train": "train", "val": "valid"} | {f"test_{x}": f"test_{x}" for x in ("fold", "superfamily", "family")}


def test_sets(layout: str) -> list[str]:
    return [name for name in (_FOLD_FILES if layout == "fold" else _FILES) if name.startswith("test")]


def layout_of(folder: Path) -> str | None:
    return next((name for name, (_, marker) in LAYOUTS.items() if (folder / marker).is_file()), None)


def read_layout(folder: Path, layout: str, branch: str, test_cutoff: float) -> Manifest:
    return _read_fold(folder) if layout == "fold" else _read_ec_or_go(folder, layout, branch, test_cutoff)


def _rows(path: Path, separator: str | None) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(separator)] for line in read_text(path).splitlines() if line.strip()]


def _read_ec_or_go(folder: Path, layout: str, branch: str, test_cutoff: float) -> Manifest:
    table = folder / LAYOUTS[layout][1]
    rows = _rows(table, "\t")
    # GO has four lines for each branch above the header: a title, the terms, a title, and their names.
    field, header = (BRANCHES.index(branch), 4 * len(BRANCHES)) if layout == "go" else (0, 2)
    if len(rows) <= header or not rows[header][0].startswith("#"):
        raise UserError(f"{table}: line {header + 1} is not the header '### PDB-chain'. Download the file again.")
    terms = rows[4 * field + 1]
    labels = {name: "".join(cells[field : field + 1]).split(",") for name, *cells in rows[header + 1 :]}
    identities = table.with_name(table.name.replace("annot.tsv", "test.csv"))
    is_below = _below_cutoff(identities, test_cutoff)

    def chain_of(entry: Entry) -> str:
        return entry.stem.partition("_")[0]

    sets = {}
    faults: dict[str, list[str]] = {name: [] for name in _FILES}
    for name, file in _FILES.items():
        entries = [
            each
            for each in _structures(folder, file, faults[name])
            if name != "test" or is_below.get(chain_of(each), True)
        ]
        sets[name] = _labelled(entries, chain_of, labels, set(terms), table, faults[name])
    errors = {}
    unlisted = [chain_of(entry) for entry in sets["test"] if chain_of(entry) not in is_below]
    if unlisted and test_cutoff < max(TEST_CUTOFFS):  # the whole test set is below the greatest
        errors["test"] = (
            f"{identities} has no row for {len(unlisted):,} test chains, such as {unlisted[0]}, so "
            f"test_cutoff={test_cutoff} cannot be applied. Download the file again."
        )
    return Manifest(sets, terms, multi_label=True, faults=faults, errors=errors)


def _below_cutoff(path: Path, cutoff: float) -> dict[str, bool]:
    """Read, for each test chain, whether its sequence identity to the training set is below the cutoff."""
    text = read_text(path)
    heading = f"<{cutoff:.0%}"
    for separator in ",;\t":
        try:
            rows = list(TableReader(text, separator))
        except csv.Error as error:
            raise UserError(f"{path} cannot be read ({first_line(error)}). Download the file again.") from None
        headers = [[re.sub(r"[\s#]", "", cell).lower() for cell in cells] for _, cells in rows]
        header = next((each for each in headers if {"pdb-chain", heading} <= {*each}), None)
        if header is None:
            continue
        is_below: dict[str, bool] = {}
        for line, cells in rows[headers.index(header) + 1 :]:
            row = dict(zip(header, cells, strict=False))
            chain, flag = row.get("pdb-chain", ""), row.get(heading, "").removesuffix(".0")
            if flag not in ("0", "1") or any(cells[len(header) :]) or is_below.get(chain, flag == "1") != (flag == "1"):
                raise UserError(f"{path}, line {line}: give the chain one row, with 0 or 1 under {heading}.")
            is_below[chain] = flag == "1"
        return is_below
    raise UserError(f"{path} has no header with the columns PDB-chain and {heading}. Download the file again.")


def _read_fold(folder: Path) -> Manifest:
    rows = _rows(folder / "class_map.txt", None)
    numbered = {cells[-1]: cells[0] for cells in rows}
    if numbered.keys() != set(map(str, range(len(rows)))):
        raise UserError(f"{folder / 'class_map.txt'} does not number its folds from 0. Download the file again.")
    folds = [numbered[str(number)] for number in range(len(rows))]
    sets = {}
    errors = {}
    faults: dict[str, list[str]] = {name: [] for name in _FOLD_FILES}
    for name, file in _FOLD_FILES.items():
        table = folder / f"{file}.txt"
        labels = {cells[0]: cells[-1:] for cells in _rows(table, None)}
        entries = _structures(folder, file, faults[name])
        sets[name] = _labelled(entries, lambda entry: entry.stem, labels, set(folds), table, faults[name])
        absent = sorted(labels.keys() - {entry.stem for entry in entries})
        faults[name] += [f"{table} lists {domain}, which has no file." for domain in absent]
        if absent and entries and name != "train":
            errors[name] = (
                f"{table} lists {len(absent):,} domains that have no file, such as {absent[0]}. "
                "Download the set again, or remove their lines."
            )
    return Manifest(sets, folds, faults=faults, errors=errors)


def _structures(folder: Path, name: str, faults: list[str]) -> list[Entry]:
    """Take a set's zip, or the folder that it was unpacked to. A set may be absent as long as it is not used."""
    packed = folder / f"{name}.zip"
    unpacked = folder / name
    if not (packed.exists() or unpacked.is_dir()):
        faults.append(f"{packed} is missing. Download it again.")
        return []
    return find_entries(packed if packed.exists() else unpacked)


def _labelled(
    entries: Sequence[Entry],
    key: Callable[[Entry], str],
    labels: Mapping[str, Sequence[str]],
    known: Collection[str],
    table: Path,
    faults: list[str],
) -> list[Entry]:
    """Return the entries with their labels from a table. Those that it lacks are added to `faults`."""
    kept = []
    for entry in entries:
        if (cells := labels.get(key(entry))) is None:
            faults.append(f"{entry.origin} is not in {table.name}.")
            continue
        own = tuple(filter(None, cells))
        if unknown := [label for label in own if label not in known]:
            raise UserError(f"{table}: {key(entry)} has the unlisted label '{unknown[0]}'. Download the file again.")
        kept.append(entry._replace(name=entry.name.rpartition("/")[2], labels=own))
    return kept
