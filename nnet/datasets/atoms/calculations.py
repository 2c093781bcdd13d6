"""A user's own calculations as training, validation and test sets."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from nnet.arithmetic import ceil_div
from nnet.batch_size import DEFAULT_BATCH_SIZE, DefaultBatchSize
from nnet.console import Progress
from nnet.datasets.atoms.checks import findings
from nnet.datasets.atoms.checks.findings import LocatedFrame
from nnet.datasets.atoms.checks.frames import is_usable, with_counted_labels
from nnet.datasets.atoms.discovery import entries_of, may_be_data, open_files
from nnet.datasets.atoms.formats.base import Reader
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.splits import bonded_elements, geometry_key, hold_out_of_each, index_by_head, trajectories_of
from nnet.datasets.atoms.structures import Structures
from nnet.errors import UserError, suggestion
from nnet.options import earlier_run

log = logging.getLogger(__name__)

Location = str | Path
MAX_CHECKED = 10_000  # frames of each set
MAX_SPLIT = 2_000_000  # frames
MAX_STEPS_PER_EPOCH = 1000  # with the default batch size
_SPLIT_NAMES = {"training": "train(ing)?", "validation": "val(id|idation)?", "test": "test(ing)?"}
_MAY_LEAK = "Its validation frames may be ones that the model was trained on."


class Calculations:
    """A user's own calculations, split into training, validation and test sets and checked before training.

    Files and folders in `data` that are named for a set, such as `train.xyz`, `val/` or `test.traj`, belong to that
    set. All others are for training. Without validation files, some training frames are held out. Trajectories stay
    whole where they can, so that validation frames are not the neighbours of training frames.

    In a config that continues a run, the constructor reads which frames that run held out, and holds out the same
    ones, by their content, even if files were added or rewritten. Outside a config, or with another share or seed,
    the split is drawn anew.

    Args:
        data: A file, a folder or a glob, in any format that `Structures` reads.
        train: A file, folder or glob that replaces the training set of `data`.
        val: A file, folder or glob that replaces the validation set of `data`.
        test: A file, folder or glob that replaces the test set of `data`.
        validation_share: The fraction of frames to hold out if there are no validation files. It is lowered so that
            about 2,000 frames at most are held out.
        split_seed: The seed of the choice of held-out frames.
        drop: Whether to leave out files that cannot be read; frames that have an impossible geometry, no label, a
            label that is not finite, or unconverged electronic steps; and validation and test frames with an element
            that training lacks.
        batch_size: The number of structures in a global batch. With None, it follows from `atoms_per_batch`.
        atoms_per_batch: About how many atoms a training batch has if there is no `batch_size`. Validation and test
            batches have four times as many. Batches of a large set grow so that an epoch has about 1,000 steps.
        **reading: The other keywords of `Structures`, such as `units`, `energy_key`, `target` and `num_workers`.
            `shuffle` applies to the training set alone.

    Attributes:
        training: The training set, a `Structures`.
        validation: The validation set.
        test: The test set, or None if there is none.

    Example:
        ```python
        calculations = nnet.datasets.Calculations("my_calculations/", validation_share=0.2)
        training_dataset = calculations.training
        evaluation_dataset = calculations.validation
        ```
    """

    def __init__(
        self,
        data: Location | None = None,
        *,
        train: Location | None = None,
        val: Location | None = None,
        test: Location | None = None,
        validation_share: float = 0.1,
        split_seed: int = 0,
        drop: bool = False,
        batch_size: int | None = None,
        atoms_per_batch: int = 64,
        **reading: Any,
    ) -> None:
        if not 0 < validation_share < 1 or split_seed < 0:
            raise UserError("validation_share must lie between 0 and 1, and split_seed must not be negative.")
        known = [name for each in (Calculations, Structures) for name in signature(each).parameters if name != "path"]
        if unknown := [name for name in reading if name not in known]:
            raise UserError(f"Calculations has no argument '{unknown[0]}'.{suggestion(unknown[0], known)}")
        self.drop = drop
        self.batch_size = batch_size
        self.atoms_per_batch = atoms_per_batch
        self._settings = {"share": validation_share, "seed": split_seed}
        self._earlier = earlier_run()
        sources = _named_splits(data) if data else {}
        for role, location in {"training": train, "validation": val, "test": test}.items():
            if location:
                sources[role] = [location]
        self.holds_out = "validation" not in sources
        training = sources.get("training", [])
        self.training = CalculationSplit(self, "training", training, **reading)
        self.validation = CalculationSplit(self, "validation", sources.get("validation", training), **reading)
        self.test = CalculationSplit(self, "test", sources["test"], **reading) if "test" in sources else None

    def _choose(self, split: "CalculationSplit") -> np.ndarray | None:
        """Return the indices of the frames in a split's files that belong to it, or None for all."""
        training = self.training
        if self.holds_out and split is not self.test:
            return self._held_out if split is self.validation else np.setdiff1d(training.usable, self._held_out)
        if not self.drop:
            return None
        if split is training:
            return split.usable
        known = np.any([bonded_elements(each.frame) for each in training.entries(training.indices)], axis=0)
        covered = np.array([known[each.frame.numbers].all() for each in split.entries(split.usable)], dtype=bool)
        if not covered.all():
            log.warning("left out %d %s frames with elements that training lacks.", (~covered).sum(), split.role)
        return split.usable[covered]

    @cached_property
    def _held_out(self) -> np.ndarray:
        """The indices of the validation frames in the training files."""
        if self._earlier.split and (stored := self._restore(self._own_part(self._earlier.split))) is not None:
            return stored
        training = self.training
        if len(training.usable) > MAX_SPLIT:
            raise UserError(f"{training.path} has over {MAX_SPLIT:,} frames, too many to split. Give val= as well.")
        indexes = index_by_head((entry.file, entry.frame) for entry in training.entries(training.usable))
        held = hold_out_of_each(indexes, self._settings["share"], int(self._settings["seed"]))
        if not held.any():
            raise UserError(f"{training.path} has {len(held)} frames, too few to hold any out. Give val= as well.")
        long = [each for _, index in indexes for each in trajectories_of(index)[1]]
        if long:
            how = f"Trajectories stay whole, but {len(long)} too long to spare gave the last frames."
        else:
            how = "No trajectory is on both sides."
        log.info("Holding out %s of %s frames. %s", f"{held.sum():,}", f"{len(held):,}", how)
        return training.usable[held]

    def _own_part(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Of the splits that a `Mixture` stored, return that of these files, or else that with most of these frames."""
        parts: list[Mapping[str, Any]] = [each for each in stored.get("parts", ()) if "geometries" in each]
        if not parts:
            return stored
        if own := [each for each in parts if each["validation"].keys() & self.training.spans.keys()]:
            return own[0]
        geometries = set(self._geometries(self.training.usable))
        return max(parts, key=lambda each: len(geometries.intersection(each["geometries"].split())))

    def _restore(self, stored: Mapping[str, Any]) -> np.ndarray | None:
        """Return the frames that an earlier run held out, or None if they are gone or the settings changed."""
        path = self.training.path
        if stored.get("recipe") != self._settings:
            log.warning("validation_share or split_seed has changed, so %s is split anew. %s", path, _MAY_LEAK)
            return None
        held = self._at_stored_places(stored["validation"])
        if "geometries" in stored:
            held = self._with_geometries(stored["geometries"].split(), held)
        elif held is not None and self._earlier.training_size not in (None, len(self.training.usable) - len(held)):
            # The first release knew the frames only by their places.
            log.warning("%s has changed since the run. If a file was rewritten: %s", path, _MAY_LEAK)
        if held is None:
            log.warning("%s no longer has the run's validation frames, so it is split anew. %s", path, _MAY_LEAK)
        return held

    def _at_stored_places(self, stored: Mapping[str, str]) -> np.ndarray | None:
        spans = self.training.spans
        numbers = {file: np.array(text.split(), dtype=int) for file, text in stored.items()}
        if not all(file in spans and each.max() < len(spans[file]) for file, each in numbers.items()):
            return None
        indices = np.concatenate([spans[file].start + each for file, each in numbers.items()])
        return np.intersect1d(indices, self.training.usable)

    def _with_geometries(self, wanted: Sequence[str], likely: np.ndarray | None) -> np.ndarray | None:
        """Find frames by their content. All are read only if those at the `likely` indices are not the wanted ones."""
        if likely is not None and sorted(self._geometries(likely)) == sorted(wanted):
            return likely
        usable = self.training.usable
        geometries = self._geometries(usable)
        held = usable[np.isin(geometries, wanted)]
        if len(held) and (gone := len(set(wanted).difference(geometries))):
            log.warning("%s no longer has %d of the run's %d validation frames.", self.training.path, gone, len(wanted))
        return held if len(held) else None

    def _geometries(self, indices: np.ndarray) -> list[str]:
        return [f"{geometry_key(entry.frame):x}" for entry in self.training.entries(indices)]

    def stored_split(self) -> dict[str, Any] | None:
        """Return the held-out frames by file and by content, as a checkpoint keeps them."""
        if not self.holds_out:
            return None
        held = self._held_out
        frames = {}
        for file, span in self.training.spans.items():
            start, stop = np.searchsorted(held, [span.start, span.stop])
            if start < stop:
                frames[file] = " ".join(map(str, held[start:stop] - span.start))
        return {"recipe": self._settings, "validation": frames, "geometries": " ".join(self._geometries(held))}

    def check(self, required: Collection[str]) -> None:
        """Warn of what is suspect, and refuse what cannot be trained on. `required` labels must be on every frame."""
        splits = {}
        for split in (self.training, self.validation, self.test):
            if split is None:
                continue
            splits[split.role] = list(split.entries(findings.to_check(split.indices, MAX_CHECKED, split.role)))
        keys = self.training._keys
        stress_key = keys.stress or keys.virial
        if stress_key and all(each.frame.stress is None for each in splits["training"]):
            raise UserError(
                f"no frame of {self.training.path} has '{stress_key}' and a cell. Check the name, or leave it out."
            )
        whole_training_set = len(splits["training"]) == len(self.training)
        findings.check(splits, required, self.training.is_property, whole_training_set)


class CalculationSplit(Structures):
    """The training, validation or test set of `Calculations`.

    `indices`, `usable` and `spans` hold frame indices. Those count through all the files, including the frames that
    belong to another split or are dropped.
    """

    def __init__(self, whole: Calculations, role: str, sources: Sequence[Location], **reading: Any) -> None:
        names = [*map(str, sources[:1]), *(Path(each).name for each in sources[1:])]
        title = ", ".join(names) if len(names) < 4 else f"{names[0]} and more"
        super().__init__(title, **reading)
        self.shuffle &= role == "training"
        self.whole = whole
        self.role = role
        self.is_property = self._keys.is_property
        self._sources = sources
        if role != "training":
            self._unconfirmed_fields = ()
        if whole.batch_size:
            self.batch_size = whole.batch_size
        else:
            del self.batch_size  # left to the property below

    @cached_property
    def batch_size(self) -> int:  # type: ignore[override]
        indices = self.indices[:: ceil_div(len(self), 200)]
        atoms = np.mean([len(entry.frame.numbers) for entry in self.entries(indices)])
        size = self.whole.atoms_per_batch / atoms * (1 if self.role == "training" else 4)
        return DefaultBatchSize(max(1, min(round(size), len(self)), len(self) // MAX_STEPS_PER_EPOCH))

    def __repr__(self) -> str:
        if self.whole.holds_out and self.role != "test":
            return f"{self.path} ({self.role} frames)"
        return str(self.path)

    @property
    def stored_split(self) -> dict[str, Any] | None:
        return self.whole.stored_split()

    def check_data(self, required: Collection[str]) -> None:
        """Check this split together with the others, since some faults show only between them."""
        self.whole.check(required)

    def inputs_at(self, path: Location, to_relax: bool = False) -> dict[str, Structures]:
        return {"input": self._as_input(Structures(path, batch_size=self.whole.batch_size or DEFAULT_BATCH_SIZE))}

    def entries(self, indices: np.ndarray) -> Iterator[LocatedFrame]:
        """Read the frames at these indices, with a progress bar."""
        files = np.searchsorted(self._starts, indices, side="right") - 1
        with Progress(f"reading {self.role} frames", len(indices), "frame") as progress:
            for index, file in zip(indices.tolist(), files.tolist(), strict=True):
                frame, origin = self._frame_at(index)
                yield LocatedFrame(frame, self._readers[file].path, origin)
                progress.update()

    @property
    def indices(self) -> np.ndarray:
        """The indices of the frames that belong to this split."""
        return np.arange(len(self)) if self._chosen is None else self._chosen

    @cached_property
    def spans(self) -> dict[str, range]:
        """The indices of each file's frames, by the file's absolute path."""
        bounds = zip(self._readers, self._starts[:-1].tolist(), self._starts[1:].tolist(), strict=True)
        return {
            str(reader.path.parent.resolve() / reader.path.name): range(start, end) for reader, start, end in bounds
        }

    @cached_property
    def usable(self) -> np.ndarray:
        """The indices of all frames in the files, except those that `drop` leaves out."""
        indices = np.arange(self._starts[-1])
        if not self.whole.drop:
            return indices
        entries = zip(indices, self.entries(indices), strict=True)
        bad = {index: each.origin for index, each in entries if not self._is_usable(each.frame)}
        if bad:
            log.warning(
                "left out %d frames with an impossible geometry, or with no finite and converged label: %s.",
                len(bad),
                "; ".join(list(bad.values())[: findings.MAX_NAMED]),
            )
            log.debug("Left out: %s", "; ".join(bad.values()))
        return np.setdiff1d(indices, list(bad))

    def _is_usable(self, frame: Frame) -> bool:
        """A label of weight 0 may be anything, except in a run of the first release, which knows no weights."""
        return is_usable(frame if self._of_first_release else with_counted_labels(frame), self.is_property)

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        return self.whole._choose(self)

    @cached_property
    def _readers(self) -> list[Reader]:
        if self.role == "validation" and self.whole.holds_out:
            return self.whole.training._readers
        return open_files(self._files(), self._keys, self._on_unreadable)

    def _on_unreadable(self, error: UserError) -> None:
        if self.whole.drop:
            log.warning("left out %s", error)
        elif all(Path(source).is_file() for source in self._sources):
            raise error from None
        else:
            raise UserError(f"{error} drop=true leaves out every file that cannot be read.") from None

    def _files(self) -> list[Path]:
        if not self._sources:
            raise UserError(
                "no data. Pass data=PATH, or train=PATH and val=PATH: each a file, a folder or a glob in quotes, "
                "such as data=my_calculations/."
            )
        files = self._find(*self._sources, on_error=self._on_unreadable)
        if self.role != "training":
            return files
        others = [self.whole.test] if self.whole.holds_out else [self.whole.test, self.whole.validation]
        taken = {file for split in others if split is not None for file in split._resolved_files()}
        # Training leaves out the files of the other sets. If none would be left it keeps them, and the check warns.
        return [file for file in files if file.resolve() not in taken] or files

    def _resolved_files(self) -> set[Path]:
        return {reader.path.resolve() for reader in self._readers}


def _named_splits(data: Location) -> dict[str, list[Location]]:
    """Sort a folder's entries into the sets that they are named for. The rest are for training."""
    entries = entries_of(data)
    stems = {each: each.name.lower().split(".")[0] for each in entries if may_be_data(each)}
    # Beside a train_300K, a test_300K is a test set. Beside other runs, test_encut is one more run.
    pattern = r"({0})_?(set|data)?([-_\d].*)?|.*[-_]({0})_?(set|data)?"
    if not any(re.fullmatch(pattern.format(_SPLIT_NAMES["training"]), stem) for stem in stems.values()):
        pattern = r"({0})_?(set|data)?"
    splits: dict[str, list[Location]] = {}
    for entry, stem in stems.items():
        named = (role for role, word in _SPLIT_NAMES.items() if re.fullmatch(pattern.format(word), stem))
        splits.setdefault(next(named, "training"), []).append(entry)
    return splits if len(splits) > 1 and "training" in splits else {"training": [data]}
