"""Raw S2EF shards: `N.extxyz.xz` with total energies, and `N.txt.xz` with a line of ids and reference per frame."""

import re
from collections.abc import Iterator
from pathlib import Path

from nnet.datasets.atoms.formats.base import Format, Note, lines_of, open_text, reading
from nnet.datasets.atoms.formats.extxyz import read_extxyz
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

_LINE = re.compile(r"random(\d+)\s*,\s*frame(\d+)\s*,\s*([-+]?\d*\.?\d+(?:e[-+]?\d+)?)", re.IGNORECASE)


def is_named_like_a_shard(path: Path) -> bool:
    return re.fullmatch(r"\d+\.extxyz(\.xz)?", path.name) is not None


def reference_file(path: Path) -> Path | None:
    """Return the text file that makes `path` a shard, compressed or not."""
    if not is_named_like_a_shard(path):
        return None
    candidates = (path.with_name(path.name.split(".")[0] + ending) for ending in (".txt.xz", ".txt"))
    return next(filter(Path.is_file, candidates), None)


def files_of(shard: Path) -> list[Path]:
    return list(filter(None, (shard, reference_file(shard))))


def read_shard(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    _, references = files_of(path)
    with reading(references), open_text(references) as file:
        lines = [line.strip() for line in lines_of(file) if line.strip()]
    frames = 0
    for frame in read_extxyz(path, keys):
        if isinstance(frame, Note):
            yield frame
            continue
        frames += 1
        if frames > len(lines):
            continue
        if not (match := _LINE.fullmatch(lines[frames - 1])):
            raise UserError(
                f"{references}, entry {frames}: found {lines[frames - 1][:60]!r}. "
                "Each line must be like 'random123,frame4,-310.5'."
            )
        frame.sid = int(match[1])
        frame.fid = int(match[2])
        frame.reference_energy = float(match[3])
        yield frame
    if frames != len(lines):
        raise UserError(
            f"{path} has {frames} frames but {references.name} has {len(lines)} lines. "
            "One is truncated or from another shard: copy both again."
        )


FORMAT = Format("OC20 shard", reference_file, read_shard, files_of, version=0)
