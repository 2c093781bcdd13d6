"""The rounds: train a committee, explore, choose, label.

Every random number follows from the seed and the round, and each stage reads its inputs from the disk. So a resumed
loop chooses the frames of an uninterrupted one.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

import ase
import numpy as np
import torch

from nnet.arithmetic import ceil_div
from nnet.errors import UserError
from nnet.files import write_json
from nnet.simulation.active_learning import scores
from nnet.simulation.active_learning.exploration import Condition, Members, Trajectory, cell_can_change, explore
from nnet.simulation.active_learning.outputs import read_outputs
from nnet.simulation.active_learning.selection import choose
from nnet.simulation.active_learning.settings import ActiveLearning
from nnet.simulation.active_learning.slurm import label_on_slurm
from nnet.simulation.active_learning.starts import rattled, strained
from nnet.simulation.active_learning.store import Round, Store, read_frames, read_json, write_frames
from nnet.simulation.active_learning.teacher import (
    MAX_FAILURES_IN_A_ROW,
    Teacher,
    TimeLimit,
    failing_teacher,
    label_here,
)
from nnet.simulation.active_learning.workers import Workers
from nnet.training.compile.blocks import missing_compiler
from nnet.training.seeding import derive_seed

log = logging.getLogger(__name__)

COPIES = 0.2  # of the labels
HELD_OUT = 0.1
MAX_HELD_OUT = 100  # frames
FRAMES_PER_TRAJECTORY = 3  # that a round takes, at most, on average
STEPS_THAT_REPAY = 10_000  # of dynamics in all rounds, for compiling


class Member(NamedTuple):
    folder: Path
    data: Path
    seed: int


class Explored(NamedTuple):
    frames: list[ase.Atoms]
    stops: Counter[str]  # how many trajectories stopped early, by cause
    trajectories: int


@dataclass
class Loop:
    settings: ActiveLearning
    store: Store
    teacher: Teacher | None
    workers: Workers
    train: Callable[[Member], None]  # runs in a worker
    on_growth: Callable[[], None]  # called before work that outdates a final model
    config: Path | None  # if a member cannot be opened without it
    seed: int
    device: str
    compile: str

    def run(self) -> bool:
        """Return whether the labels are complete. If not, the user has frames to run."""
        if not self.store.rounds():
            self._add(self.store.round(0), self._first_copies())
        while True:
            if not self._label():
                return False
            labels = self.store.gather()
            latest = self.store.rounds()[-1]
            self._score(latest)
            left = self.settings._labels - len(labels)
            if left <= 0:
                log.info("All %d labels are in %s.", len(labels), self.store.labelled)
                return True
            # A few labels, as in the place of failed ones, are not worth another committee.
            are_few = left <= self._per_round // 2 and self.store.held_out.exists()
            if are_few and self._has_conditions_of_now(latest) and (frames := self._choose(latest, left)):
                self._add(latest, frames)
            elif not self._next_round(self.store.round(latest.number + 1), labels):
                log.info("Exploration finds nothing new. The %d labels are in %s.", len(labels), self.store.labelled)
                return True

    @cached_property
    def _structures(self) -> list[ase.Atoms]:
        return read_frames(self.store.structures)

    @property
    def _held_out_size(self) -> int:
        return min(max(round(HELD_OUT * self.settings._labels), 2), MAX_HELD_OUT)

    @property
    def _per_round(self) -> int:
        explored = self.settings._labels - round(COPIES * self.settings._labels) - self._held_out_size
        return ceil_div(explored, self.settings._rounds)

    def _generator(self, *position: int | str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, "active learning", *position))

    def _first_copies(self) -> list[ase.Atoms]:
        copies = self._copies(max(round(COPIES * self.settings._labels), 2), "first")
        if missing := sorted(_elements(self._structures) - _elements(copies)):
            raise UserError(f"the first {len(copies)} frames cannot cover {', '.join(missing)} as well. Raise labels=.")
        return copies

    def _copies(self, count: int, *position: int | str) -> list[ase.Atoms]:
        generator = self._generator("copies", *position)
        order = _covering_order(self._structures, generator)
        copies = []
        for number in range(count):
            place = order[number % len(order)]
            copies.append(rattled(self._structures[place], generator))
            copies[-1].info["structure"] = place
        return copies

    def _add(self, round: Round, frames: Sequence[ase.Atoms]) -> None:
        self.on_growth()
        self.store.add(round, frames)

    def _label(self) -> bool:
        if self.store.outputs.exists() or self.teacher is None:
            self.store.pending()
            read_outputs(self.store, self.on_growth)
        pending = self.store.pending()
        if pending and self.teacher is None:
            log.info(
                "%d frames wait in %s. Run a single point of each, put the outputs anywhere in %s, and start again "
                "with --load_last. To give a frame up, make an empty file such as %s.",
                *(len(pending), self.store.to_label, self.store.outputs, self.store.failure_of(pending[0])),
            )
            return False
        if pending and self.teacher:
            self.on_growth()
            log.info("Round %d: labelling %d frames.", pending[-1].info["round"], len(pending))
            limit = TimeLimit(self.teacher, self.store.read_labels())
            if self.settings._slurm is None:
                label_here(self.teacher, pending, self.store, limit)
            else:
                label_on_slurm(self.teacher, self.settings._slurm, self.store, limit)
            self.store.pending()
            last = self.store.frames()[-MAX_FAILURES_IN_A_ROW:]  # small batches count together
            if not any(self.store.label_of(each).exists() for each in last):
                raise failing_teacher(last, self.store)
        self._require_every_element()
        return True

    def _require_every_element(self) -> None:
        """A committee refuses an element that it has not seen."""
        frames = [each for each in self.store.frames() if not each.info["held_out"]]
        known = _elements([each for each in frames if self.store.label_of(each).exists()])
        if not known:
            raise failing_teacher(frames, self.store)
        if missing := sorted(_elements(self._structures) - known):
            raise UserError(
                f"every frame with {', '.join(missing)} has failed. Mend the teacher, delete the .failed files in "
                f"{self.store.labels}, and go on with --load_last."
            )

    def _next_round(self, round: Round, labels: Sequence[ase.Atoms]) -> bool:
        """Return whether it has frames to label."""
        left = self.settings._labels - len(labels)
        held_out = 0 if any(each.info["held_out"] for each in labels) else min(self._held_out_size, left)
        trajectories = self._trajectories(round, "explored", self._per_round)
        trajectories += self._trajectories(round, "held_out", held_out) if held_out else []
        if missing := [each for each in trajectories if not each.path.exists()]:
            self.on_growth()
            self._train(round, [each for each in labels if not each.info["held_out"]])
            log.info("Round %d: running %d trajectories.", round.number, len(missing))
            self.workers.map("exploring", "trajectory", partial(explore, self._members(round)), missing)
        explored = _explored(round, "explored")
        for cause, number in explored.stops.items():
            log.info("Round %d: %d of %d trajectories stopped: %s.", round.number, number, explored.trajectories, cause)
        wanted = min(self._per_round, left - held_out)
        frames = self._choose(round, wanted)
        if explored.stops and len(explored.frames) < wanted:  # they stopped too soon to leave a choice
            frames += self._copies(wanted - len(frames), round.number)
        frames += self._draw_held_out(round, held_out)
        if frames:
            self._add(round, frames)
        else:
            self._score(round)
        return bool(frames)

    def _train(self, round: Round, training: Sequence[ase.Atoms]) -> None:
        if not round.training.exists():
            write_frames(round.training, training)
        size = self.settings._committee
        log.info("Round %d: training %d models on %d frames.", round.number, size, len(training))
        seeds = [derive_seed(self.seed, "member", round.number, number) for number in range(size)]
        members = [Member(round.member(number), round.training, seed) for number, seed in enumerate(seeds)]
        self.workers.map("training the committee", "model", self.train, members)

    def _members(self, round: Round) -> Members:
        return Members(round.members(), self.config, self.device, self._compiles_dynamics())

    def _compiles_dynamics(self) -> Literal["on", "off"]:
        """Decide once, since compiled code rounds differently."""
        choice = read_json(self.store.record).get("compile") if self.compile == "auto" else self.compile
        if choice is None:
            steps = self.settings._rounds * self.settings._md_steps * self._trajectory_count(self._per_round)
            choice = "on" if steps >= STEPS_THAT_REPAY else "off"
        if choice == "on" and self.compile == "auto" and self._obstacle:
            log.info("The dynamics are not compiled: %s.", self._obstacle)
            choice = "off"
        self.store.remember(compile=choice)
        return "on" if choice == "on" else "off"

    @cached_property
    def _obstacle(self) -> str | None:
        return self.workers.map("trying the compiler", "trial", missing_compiler, [torch.device(self.device)])[0]

    @cached_property
    def _conditions(self) -> list[Condition]:
        return [Condition(*each) for each in product(self.settings._temperatures, self.settings._pressures)]

    def _has_conditions_of_now(self, round: Round) -> bool:
        """A resume may name other temperatures or pressures."""
        return all(round.trajectories(f"explored_*_{each}_{self.settings._md_steps}") for each in self._conditions)

    def _trajectory_count(self, frames: int) -> int:
        conditions = len(self._conditions)
        return conditions * ceil_div(max(frames, len(self._structures)), FRAMES_PER_TRAJECTORY * conditions)

    def _trajectories(self, round: Round, purpose: str, frames: int) -> list[Trajectory]:
        """Every other pass over the conditions goes on from an earlier frame, so a melt is also seen as it cools."""
        generator = self._generator(purpose, round.number)
        conditions = self._conditions
        earlier = [
            each
            for each in self.store.frames()
            if "spread" in each.info and not each.info["held_out"] and not self.store.failure_of(each).exists()
        ]
        order = generator.permutation(len(self._structures)).tolist()
        trajectories = []
        for number in range(self._trajectory_count(frames)):
            asked = conditions[number % len(conditions)]
            if earlier and (number // len(conditions) + round.number) % 2:
                start = earlier[generator.integers(len(earlier))].copy()
            else:
                start = strained(self._structures[order[number % len(order)]], generator, size=0.5)
                start.info["structure"] = order[number % len(order)]
            structure = self._structures[start.info["structure"]]
            condition = asked if cell_can_change(structure) else asked._replace(pressure=None)
            path = round.trajectory(f"{purpose}_{number:04}_{asked}_{self.settings._md_steps}")
            seed = int(generator.integers(2**32))
            trajectories.append(Trajectory(path, structure, start, condition, self.settings._md_steps, seed))
        return trajectories

    def _choose(self, round: Round, count: int) -> list[ase.Atoms]:
        new = [each for each in _explored(round, "explored").frames if each.info["spread"] > self.settings._tolerance]
        return choose(new, self.store.frames(), count)

    def _draw_held_out(self, round: Round, count: int) -> list[ase.Atoms]:
        """Take evenly spaced frames, whatever their spread."""
        explored = _explored(round, "held_out").frames
        taken = min(count, len(explored))
        frames = [explored[(number + 1) * len(explored) // taken - 1] for number in range(taken)]
        frames += self._copies(count - taken, "held out", round.number)
        for frame in frames:
            frame.info["held_out"] = True
        return frames

    def _score(self, round: Round) -> None:
        if not round.number or round.scores.exists() or not self.store.held_out.exists():
            return
        task = partial(scores.score, self._members(round))
        (result,) = self.workers.map("scoring the committee", "set", task, [self.store.held_out])
        explored = _explored(round, "explored")
        labels = len(read_frames(round.training))
        counts = {"stopped": explored.stops.total(), "trajectories": explored.trajectories}
        write_json(round.scores, {"round": round.number, "labels": labels, **counts, **result})
        log.info(
            "Round %d: with %d labels, the committee's held-out MAE is %.1f meV/Å and %.1f meV/atom.",
            *(round.number, labels, 1000 * result["forces_mae"], 1000 * result["energy_mae_per_atom"]),
        )


def _explored(round: Round, purpose: str) -> Explored:
    trajectories = list(map(read_frames, round.trajectories(f"{purpose}_*")))
    stops = Counter(frames[0].info["stopped"] for frames in trajectories if "stopped" in frames[0].info)
    return Explored([frame for frames in trajectories for frame in frames[1:]], stops, len(trajectories))


def _elements(frames: Sequence[ase.Atoms]) -> set[str]:
    return {symbol for each in frames for symbol in each.symbols.species()}


def _covering_order(structures: Sequence[ase.Atoms], generator: np.random.Generator) -> list[int]:
    """Shuffle, and put first those that bring a new element."""
    seen: set[int] = set()
    first: list[int] = []
    rest: list[int] = []
    for place in generator.permutation(len(structures)).tolist():
        elements = set(structures[place].numbers.tolist())
        (rest if elements <= seen else first).append(place)
        seen |= elements
    return first + rest
