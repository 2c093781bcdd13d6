"""Labels of residues: a string with a letter for each, or rows that name a chain and a number."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from nnet.datasets.proteins.entries import Entry, EntryReader, ResidueRow
from nnet.datasets.proteins.files import residue_names
from nnet.errors import UserError

log = logging.getLogger(__name__)

RESIDUE_COLUMNS = ("residue", "residue_number", "resnum", "resid", "resi", "res_num", "resseq", "residue_id")
UNKNOWN = "?"  # the letter of a residue without a label
LISTED, UNLISTED = "1", "0"  # the labels of a table that only lists residues
_NUMBER = re.compile(r"([-+]?\d+)(?:\.0+)? ?([A-Za-z]?)")


def residue_row(table: Path, line: int, chain: str, number: str, label: str) -> ResidueRow:
    if not (parts := _NUMBER.fullmatch(number)):
        raise UserError(
            f"{table}, line {line}: '{number[:100]}' is no residue's number. Write it as the structure file does, "
            "such as 52 or 52A, with one residue to a row."
        )
    return ResidueRow(line, chain, f"{int(parts[1])}{parts[2].upper()}", label)


def aligned_labels(
    table: Path, entries: Sequence[Entry], lengths: Sequence[int], unlisted: str | None
) -> list[Sequence[str | None]]:
    """Return a label, or None, for each residue of each entry. `unlisted` is that of a residue without a row."""
    aligned: list[Sequence[str | None]] = []
    with EntryReader() as reader:
        for entry, length in zip(entries, lengths, strict=True):
            if entry.residue_rows:
                aligned.append(_by_number(table, entry, residue_names(reader.read(entry), entry.chain), unlisted))
            elif len(entry.letters) == length:
                aligned.append([None if letter == UNKNOWN else letter for letter in entry.letters])
            else:
                raise UserError(
                    f"{table}: {entry.label} has {length:,} residues, and its label {len(entry.letters):,} letters. "
                    "Give one for each residue that has a CA atom, in the file's order, or label residues by number."
                )
    return aligned


def _by_number(table: Path, entry: Entry, names: Sequence[tuple[str, str]], unlisted: str | None) -> list[str | None]:
    places: dict[tuple[str, str], list[int]] = {}
    for place, (chain, number) in enumerate(names):
        for key in {(chain, number), ("", number)}:
            places.setdefault(key, []).append(place)
    labels: list[str | None] = [unlisted] * len(names)
    rows: dict[int, ResidueRow] = {}
    for row in entry.residue_rows:
        found = places.get((row.chain, row.number), [])
        residue = f"residue {row.number}" + (f" in chain {row.chain}" if row.chain else "")
        if len(found) != 1:
            chains = ", ".join(dict.fromkeys(chain or "(none)" for chain, _ in names))
            cause = f"has {residue} {len(found)} times" if found else f"has no {residue} with a CA atom"
            raise UserError(
                f"{table}, line {row.line}: {entry.name} {cause}. Its chains are {chains}. "
                "Give the chain and the number that the file has, or remove the row."
            )
        if (earlier := rows.setdefault(found[0], row)).label != row.label:
            raise UserError(f"{table}, line {row.line}: {residue} has another label on line {earlier.line}. Keep one.")
        labels[found[0]] = None if row.label in ("", UNKNOWN) else row.label
    return labels
