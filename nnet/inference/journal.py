"""Results of a long pass over datasets, kept one by one so that an interruption loses none."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nnet.files import sync

_ENDING = ".journal"


def journal_bytes(results: Path) -> int:
    """Return a number that grows as long as some pass advances."""
    return sum(path.stat().st_size for path in results.glob(f".*/*{_ENDING}"))


class Journal:
    """A folder with a file per process and start. A line of JSON holds a set's name, an index and a record."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self.folder = folder
        self._sizes = sizes

    def open(self, key: str) -> bool:
        """Keep what is there if it was made under the same key. Return whether anything had to go."""
        stale = self.folder.exists() and not (self.folder / key).exists()
        if stale:
            shutil.rmtree(self.folder)
        self.folder.mkdir(exist_ok=True)
        (self.folder / key).touch()
        return stale

    def scan(self) -> None:
        """Find the file and offset of every whole record."""
        self._files = sorted(self.folder.glob(f"*{_ENDING}"))
        self._places = {name: np.full((size, 2), -1) for name, size in self._sizes.items()}
        for number, path in enumerate(self._files):
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    try:
                        name, index, _ = json.loads(line)
                    except ValueError:  # a kill cut it short
                        break
                    self._places[name][index] = number, offset
                    offset += len(line)

    def missing(self, name: str) -> np.ndarray:
        return np.flatnonzero(self._places[name][:, 0] < 0)

    @contextmanager
    def appending(self) -> Iterator[Callable[[str, int, Any], None]]:
        path = self.folder / f"{uuid.uuid4().hex}{_ENDING}"
        with path.open("w") as file:
            yield lambda *entry: print(json.dumps(entry), file=file, flush=True)
        sync(path)

    def records(self, name: str) -> Iterator[Any]:
        """Yield a set's records in order."""
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in self._files]
            for number, offset in self._places[name]:
                files[number].seek(offset)
                yield json.loads(files[number].readline())[2]
