"""The cfg files of MLIP's moment tensor potentials. They number their elements, which a type_map.raw names."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats.base import Format, Note, head, reading
from nnet.datasets.atoms.formats.dft.vasp import is_beside_output
from nnet.datasets.atoms.formats.training_sets import records
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

_SCALARS = {"size", "energy"}
_FIELDS = _SCALARS | {"supercell", "atomdata:", "plusstress:", "stress:", "virial:"}
_VOIGT = ("xx", "yy", "zz", "yz", "xz", "xy")
_VECTORS = {name: [name + axis for axis in "xyz"] for name in ("cartes_", "direct_", "f")}


def is_cfg(path: Path) -> bool:
    return head(path).lstrip().startswith("BEGIN_CFG") or _is_first_version(path)


def _is_first_version(path: Path) -> bool:
    return head(path).split(None, 2)[:2] == ["BEGIN", "Size"]


def files_of(path: Path) -> list[Path]:
    return [path, *filter(Path.is_file, [path.with_name(records.TYPE_MAP)])]


def read_cfg(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    with reading(path):
        if _is_first_version(path):
            raise UserError("this is MLIP's old layout, with BEGIN for BEGIN_CFG. Convert it with `mlp convert-cfg`.")
        if not path.with_name(records.TYPE_MAP).is_file():
            raise UserError(
                f"an MTP cfg file does not say which element each type is. Write a {records.TYPE_MAP} beside it, "
                "with the chemical symbol of type 0 on the first line, that of type 1 on the second, and so on."
            )
        names = records.words_of(path.with_name(records.TYPE_MAP))
    yield from records.read_records(
        path, partial(records.between, "BEGIN_CFG", "END_CFG"), partial(_parse, names, keys)
    )


def _fields(lines: Sequence[str]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return the lines of each field, starting with the rest of its title's line, and the features."""
    fields: dict[str, list[str]] = {}
    features = {}
    rows = None
    for line in lines[1:]:
        word, rest = [*line.split(None, 1), ""][:2]
        if word == "Feature":
            name, value = [*rest.split(None, 1), "", ""][:2]
            features[name], rows = value.strip(), None
        elif word.lower() in _FIELDS and word.lower() not in fields:
            fields[word.lower()] = rows = [rest]
        elif rows is None or (word[0].isalpha() and word.lower() not in ("nan", "inf")):
            raise UserError(f"did not expect '{line.strip()[:60]}'. Correct or remove that line.")
        else:
            rows.append(line)
    return fields, features


def _columns(fields: dict[str, list[str]], field: str, rows: int) -> dict[str, np.ndarray]:
    """Return the columns of a field whose title names them."""
    title, *lines = fields[field]
    names = title.split()
    if len(set(names)) < len(names):
        raise UserError(f"'{' '.join(names)}' names a column twice. Correct that line.")
    if len(lines) != rows:
        raise UserError(f"the number of rows under '{' '.join(names)}' is {len(lines)}, not {rows}. Correct the frame.")
    return dict(zip(names, records.stated_table(lines, len(names)).T, strict=True))


def _parse(names: Sequence[str], keys: LabelKeys, lines: list[str]) -> Iterator[Frame | Note]:
    fields, features = _fields(lines)
    if not {"size", "atomdata:"} <= fields.keys():
        raise UserError("it lacks its Size or its AtomData. Correct or remove the frame.")
    scalars = {name: records.stated_table(["".join(fields[name])], 1).item() for name in fields.keys() & _SCALARS}
    vectors = [line for line in fields.get("supercell", []) if line.strip()]
    if len(vectors) not in (0, 3):
        raise UserError(
            f"its Supercell has {len(vectors)} vectors. Give three, with a long one where it is not periodic, or none."
        )
    cell = records.stated_table(vectors, 3) if vectors else np.zeros((3, 3))
    columns = _columns(fields, "atomdata:", int(scalars["size"]))
    triples = {
        name: np.stack([columns.pop(part) for part in parts], axis=1)
        for name, parts in _VECTORS.items()
        if columns.keys() >= set(parts)
    }
    if "cartes_" not in triples and not ("direct_" in triples and vectors):
        raise UserError("its AtomData has neither cartes_x, _y and _z, nor direct_x, _y and _z with a cell. Add them.")
    positions = triples["cartes_"] if "cartes_" in triples else triples["direct_"] @ cell
    columns.pop("id", None)
    types = columns.pop("type", np.zeros(len(positions)))
    if not (np.isfinite(types).all() and (types == abs(types.round())).all()):
        raise UserError("a type is not a whole number of 0 or more. Correct or remove the frame.")
    elements = records.elements_of(types.astype(int), names)
    values: dict[str, Any] = features | columns | {"energy": scalars.get("energy"), "forces": triples.get("f")}
    if "plusstress:" in fields:
        virial = _columns(fields, "plusstress:", 1)
        if virial.keys() != set(_VOIGT):
            raise UserError(f"PlusStress must have the columns {' '.join(_VOIGT)}. Correct or remove the frame.")
        values["virial"] = np.concatenate([virial[name] for name in _VOIGT])
    if fields.keys() & {"stress:", "virial:"}:
        yield Note("'Stress:' and 'Virial:' are not read, since their sign and unit vary. Write them as 'PlusStress:'")
    if "MTP" in features.get("EFS_by", ""):
        yield Note("its EFS_by says that an MTP predicted labels in it. They are read like any others")
    frame = make_frame(elements, positions, cell, bool(vectors), values, keys)
    frame.extras = Extras.pack(features, columns)
    yield frame


FORMAT = Format("MTP's cfg", is_cfg, read_cfg, files_of, taken_from_folder=lambda path: not is_beside_output(path))
