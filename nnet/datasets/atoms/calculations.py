"""A user's own calculations as training, validation and test sets."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnet.console import Progress
from nnet.datasets.atoms.checks import findings
from nnet.datasets.atoms.checks import frames as faults
from nnet.datasets.atoms.checks.findings import Entry
from nnet.datasets.atoms.discovery import find_files, is_companion
from nnet.datasets.atoms.formats.base import Reader
from nnet.datasets.atoms.splits import TrajectoryIndex, bonded_elements, hold_out, trajectories_of
from nnet.datasets.atoms.structures import Structures
from nnet.errors import UserError
from nnet.options import earlier_run

log = logging.getLogger(__name__)

Place = str | Path
MAX_CHECKED = 10_000  # frames of each set
MAX_SPLIT = 2_000_000
MAX_STEPS_PER_EPOCH = 1000  # with the default batch size
_WORDS = {"training": "train(ing)?", "validation": "val(id|idation)?", "test": "test(ing)?"}


class Calculations:
    """`data` as the sets `training`, `validation` and `test`; `train`, `val` and `test` each replace one.

    Entries of `data` that are named for a set belong to it. Without validation files, `validation_share` of the frames
    is held out. `drop` leaves out the frames that would stop a run. Without a `batch_size`, a batch has about
    `atoms_per_batch` atoms. Further arguments are those of `Structures`.
    """

    def __init__(
        self,
        data: Place | None = None,
        *,
        train: Place | None = None,
        val: Place | None = None,
        test: Place | None = None,
        validation_share: float = 0.1,
        split_seed: int = 0,
        drop: bool = False,
        batch_size: int | None = None,
        atoms_per_batch: int = 64,
        **reading: Any,
    ) -> None:
        if not 0 < validation_share < 1 or split_seed < 0:
            raise UserError("validation_share must lie between 0 and 1, and split_seed must not be negative.")
        self.drop, self.batch_size, self.atoms_per_batch = drop, batch_size, atoms_per_batch
        self._recipe, self._earlier = {"share": validation_share, "seed": split_seed}, earlier_run().split
        places = _named_parts(data) if data else {}
        places |= {name: [each] for name, each in {"training": train, "validation": val, "test": test}.items() if each}
        self.holds_out = "validation" not in places
        training = places.get("training", [])
        self.training = CalculationSplit(self, "training", training, **reading)
        self.validation = CalculationSplit(self, "validation", places.get("validation", training), **reading)
        self.test = CalculationSplit(self, "test", places["test"], **reading) if "test" in places else None

    def choose(self, part: "CalculationSplit") -> np.ndarray | None:
        """Return the places in a part's files that belong to it, or None for all."""
        if self.holds_out and part is not self.test:
            return self._held_out if part is self.validation else np.setdiff1d(self.training.usable, self._held_out)
        if not self.drop:
            return None
        if part is self.training:
            return part.usable
        known = np.any([bonded_elements(each.frame) for each in self.training.entries(self.training.places)], axis=0)
        covered = np.array([known[each.frame.numbers].all() for each in part.entries(part.usable)], dtype=bool)
        if not covered.all():
            log.warning("left out %d %s frames with elements that training lacks.", (~covered).sum(), part.role)
        return part.usable[covered]

    @cached_property
    def _held_out(self) -> np.ndarray:
        whole = self.training
        if self._earlier and (stored := self._restore(self._earlier)) is not None:
            return stored
        if len(whole.usable) > MAX_SPLIT:
            raise UserError(f"{whole.path} has over {MAX_SPLIT:,} frames, too many to split. Give val= as well.")
        index = TrajectoryIndex.of((entry.file, entry.frame) for entry in whole.entries(whole.usable))
        held = hold_out(index, self._recipe["share"], int(self._recipe["seed"]))
        if not held.any():
            raise UserError(f"{whole.path} has {len(held)} frames, too few to hold any out. Give val= as well.")
        cut = len(trajectories_of(index)[1])
        how = (
            f"Trajectories stay whole, but {cut} too long to spare gave the last frames."
            if cut
            else "No trajectory is on both sides."
        )
        log.info("Holding out %s of %s frames. %s", f"{held.sum():,}", f"{len(held):,}", how)
        return whole.usable[held]

    def _restore(self, stored: Mapping[str, Any]) -> np.ndarray | None:
        spans = self.training.spans
        numbers = {file: np.array(text.split(), dtype=int) for file, text in stored["validation"].items()}
        if not all(file in spans and each.max() < len(spans[file]) for file, each in numbers.items()):
            log.warning("%s no longer has the run's validation frames, so it is split anew.", self.training.path)
            return None
        if stored["recipe"] != self._recipe:
            return None
        places = np.concatenate([spans[file].start + each for file, each in numbers.items()])
        return np.intersect1d(places, self.training.usable)

    def stored_split(self) -> dict[str, Any] | None:
        """Return the held-out frames by file, as a checkpoint keeps them."""
        if not self.holds_out:
            return None
        held, frames = self._held_out, {}
        for file, span in self.training.spans.items():
            if len(own := held[slice(*np.searchsorted(held, [span.start, span.stop]))]):
                frames[file] = " ".join(map(str, own - span.start))
        return {"recipe": self._recipe, "validation": frames}

    def check(self, required: Collection[str]) -> None:
        """Warn of what is suspect, and refuse what cannot be trained on. `required` labels must be on every frame."""
        parts = {}
        for part in (each for each in (self.training, self.validation, self.test) if each is not None):
            places = part.places
            if len(places) > MAX_CHECKED:  # in stretches, which keeps neighbouring frames together
                log.info("Checking %s of the %s %s frames.", f"{MAX_CHECKED:,}", f"{len(places):,}", part.role)
                places = np.concatenate([each[:10] for each in np.array_split(places, MAX_CHECKED // 10)])
            parts[part.role] = list(part.entries(places))
        keys = self.training._keys
        if (key := keys.stress or keys.virial) and all(each.frame.stress is None for each in parts["training"]):
            raise UserError(
                f"no frame of {self.training.path} has '{key}' and a cell. Check the name, or leave it out."
            )
        whole = len(parts["training"]) == len(self.training)
        findings.check(parts, required, not self.training.is_property, whole_training_set=whole)


class CalculationSplit(Structures):
    """One set of `Calculations`."""

    def __init__(self, whole: Calculations, role: str, sources: Sequence[Place], **reading: Any) -> None:
        names = [*map(str, sources[:1]), *(Path(each).name for each in sources[1:])]
        super().__init__(
            ", ".join(names) if len(names) < 4 else f"{names[0]} and more", shuffle=role == "training", **reading
        )
        self.whole, self.role, self._sources, self.is_property = whole, role, sources, self._keys.is_property
        if whole.batch_size:
            self.batch_size = whole.batch_size
        else:
            del self.batch_size  # left to the property below

    @cached_property
    def batch_size(self) -> int:  # type: ignore[override]
        places = self.places[:: -(-len(self) // 200)]
        atoms = np.mean([len(entry.frame.numbers) for entry in self.entries(places)])
        size = self.whole.atoms_per_batch / atoms * (1 if self.role == "training" else 4)
        return max(1, min(round(size), len(self)), len(self) // MAX_STEPS_PER_EPOCH)

    def __repr__(self) -> str:
        shared = self.whole.holds_out and self.role != "test"
        return f"{self.path}{f' ({self.role} frames)' * shared}"

    @property
    def stored_split(self) -> dict[str, Any] | None:
        return self.whole.stored_split()

    def check_data(self, required: Collection[str]) -> None:
        """Check this split together with the others, since some faults show only between them."""
        self.whole.check(required)

    def inputs_at(self, path: Place, to_relax: bool = False) -> dict[str, Structures]:
        return {"input": self._as_input(Structures(path, batch_size=self.whole.batch_size or 8))}

    def entries(self, places: np.ndarray) -> Iterator[Entry]:
        files = np.searchsorted(self._starts, places, side="right") - 1
        with Progress(f"reading {self.role} frames", len(places), "frame") as progress:
            for place, file in zip(places.tolist(), files.tolist(), strict=True):
                frame, origin = self._frame_at(place)
                yield Entry(frame, self._readers[file].path, origin)
                progress.update()

    @property
    def places(self) -> np.ndarray:
        return np.arange(len(self)) if self._chosen is None else self._chosen

    @cached_property
    def spans(self) -> dict[str, range]:
        """The places of each file's frames."""
        bounds = zip(self._readers, self._starts[:-1].tolist(), self._starts[1:].tolist(), strict=True)
        return {
            str(reader.path.parent.resolve() / reader.path.name): range(start, end) for reader, start, end in bounds
        }

    @cached_property
    def usable(self) -> np.ndarray:
        """All places in the files, but for those that `drop` leaves out."""
        places = np.arange(self._starts[-1])
        if not self.whole.drop:
            return places
        entries = zip(places, self.entries(places), strict=True)
        bad = {place: each.place for place, each in entries if not faults.is_usable(each.frame, not self.is_property)}
        if bad:
            log.warning(
                "left out %d frames with an impossible geometry, or with no finite and converged label: %s.",
                len(bad),
                "; ".join(list(bad.values())[: findings.MAX_NAMED]),
            )
            log.debug("Left out: %s", "; ".join(bad.values()))
        return np.setdiff1d(places, list(bad))

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        return self.whole.choose(self)

    @cached_property
    def _readers(self) -> list[Reader]:
        if self.role == "validation" and self.whole.holds_out:
            return self.whole.training._readers
        return super()._readers

    def _files(self) -> list[Path]:
        if not self._sources:
            raise UserError(
                "no data. Pass data=PATH, or train=PATH and val=PATH: each a file, a folder or a glob in quotes, "
                "such as data=my_calculations/."
            )
        files = find_files(*self._sources)
        if self.role != "training":
            return files
        others = [self.whole.test, *[self.whole.validation] * (not self.whole.holds_out)]
        taken = {real for part in others if part is not None for real in part._real_files()}
        # Files of another set are left to it, unless they are all that there is: that is meant, and the check says so.
        return [file for file in files if file.resolve() not in taken] or files

    def _real_files(self) -> set[Path]:
        return {reader.path.resolve() for reader in self._readers}


def _named_parts(data: Place) -> dict[str, list[Place]]:
    """Sort a folder's entries into the sets that they are named for. The rest are for training."""
    folder = Path(data).expanduser()
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    stems = {
        each: each.name.lower().split(".")[0] for each in entries if each.suffix == ".npz" or not is_companion(each)
    }
    # Beside a train_300K, a test_300K is a test set. Beside other runs, test_encut is one more run.
    pattern = r"({0})_?(set|data)?([-_\d].*)?|.*[-_]({0})_?(set|data)?"
    if not any(re.fullmatch(pattern.format(_WORDS["training"]), stem) for stem in stems.values()):
        pattern = r"({0})_?(set|data)?"
    parts: dict[str, list[Place]] = {}
    for entry, stem in stems.items():
        named = (role for role, word in _WORDS.items() if re.fullmatch(pattern.format(word), stem))
        parts.setdefault(next(named, "training"), []).append(entry)
    return parts if len(parts) > 1 and "training" in parts else {"training": [data]}
