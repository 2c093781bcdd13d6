"""Finding and running a config."""

import logging
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

import nnet
from nnet.errors import DataError, UserError, suggestion
from nnet.experiments.names import ignored_names, meant_name, unread_names
from nnet.models.model import Model
from nnet.options import Options, options_in_force
from nnet.training.data.mixture import as_training_set, with_heads
from nnet.training.evaluation import name_datasets
from nnet.training.optim.arguments import is_function, is_torch_optimizer, is_torch_scheduler
from nnet.training.optim.moments import held_by
from nnet.training.optim.optimizers import Optimizer
from nnet.training.optim.schedules import Schedule
from nnet.training.protocol import Dataset
from nnet.training.seeding import seed_everything

log = logging.getLogger(__name__)

MODULE_NAME = "nnet_config"


@dataclass(frozen=True)
class Config:
    path: Path
    source: bytes
    names: Mapping[str, Any]
    options: Options

    def get(self, name: str, default: Any = None) -> Any:
        value = self.names.get(name)
        if name == "batch_size" and name not in self.unread and not (isinstance(value, Integral) and int(value) > 0):
            return default  # the config gives it a meaning of its own, such as 0 for "automatic"
        return default if value is None else value

    @cached_property
    def unread(self) -> set[str]:
        """The names that the config assigns and does not use itself."""
        return unread_names(self.source)

    def warn_of_ignored_names(self) -> None:
        for name, cure in ignored_names(self.names, self.unread).items():
            log.warning("%s sets `%s`, which has no effect. %s", self.path, name, cure)

    def require(self, name: str) -> Any:
        if self.names.get(name) is None:
            near = [each for each in ignored_names(self.names, self.unread) if meant_name(each) == name]
            cure = f"Rename `{near[0]}`." if near else f"Add a line `{name} = ...`."
            raise UserError(f"{self.path} does not define `{name}`. {cure}")
        return self.names[name]

    @property
    def model(self) -> Model:
        model = self.require("model")
        if isinstance(model, nn.Module) and not isinstance(model, Model):
            raise UserError(
                f"{self.path}: `model` is a {type(model).__name__}, which has no loss. Give it one: "
                "model = nnet.models.Supervised(module, loss), with a loss such as torch.nn.CrossEntropyLoss(). "
                "A network on atoms goes into nnet.models.ForceField(network), and other tasks subclass nnet.Model."
            )
        if not isinstance(model, Model):
            raise UserError(
                f"{self.path}: `model` is a {type(model).__name__}. Make it an instance of a subclass of nnet.Model, "
                "such as nnet.models.ForceField(network)."
            )
        return model

    def optimizer_and_schedule(self) -> dict[str, Any]:
        """Return what the names `optimizer` and `scheduler` put in the place of the model's own.

        A config may have other uses for these names, such as an option's text, or a part of what it gives the model.
        """
        model = self.model
        found = {}
        for name, argument, ours, is_torch in (
            ("optimizer", "optimizer", Optimizer, is_torch_optimizer),
            ("scheduler", "schedule", Schedule, is_torch_scheduler),
        ):
            value = self.get(name)
            own = getattr(model, argument)
            if value is None or value is own:
                continue
            if is_torch(value) and not self._trains_the_model(value if name == "optimizer" else value.optimizer):
                log.warning("%s: `%s` is for no parameter of `model`, so nnet does not use it.", self.path, name)
            elif name in self.unread and not (isinstance(value, ours) or is_torch(value) or is_function(value)):
                log.warning("%s: `%s` is a %s, so it has no effect.", self.path, name, type(value).__name__)
            elif name in self.unread or (is_torch(value) and isinstance(own, ours)):
                found[argument] = value
        if is_torch_scheduler(found.get("schedule")) and isinstance(found.get("optimizer", model.optimizer), Optimizer):
            found["optimizer"] = found["schedule"].optimizer
        return found

    def _trains_the_model(self, optimizer: Any) -> bool:
        return not set(self.model.parameters()).isdisjoint(held_by(optimizer))

    def _named_sets(self, name: str, prefix: str) -> dict[str, Dataset]:
        return with_heads(name_datasets(self.get(name), prefix), self.get("training_dataset"))

    @property
    def validation_sets(self) -> dict[str, Dataset]:
        return self._named_sets("evaluation_dataset", "val")

    @property
    def test_sets(self) -> dict[str, Dataset]:
        return self._named_sets("test_dataset", "test")

    @property
    def relaxation_sets(self) -> dict[str, Dataset]:
        return self._named_sets("relaxation_dataset", "input")

    @property
    def test_sets_as_scored(self) -> dict[str, Dataset]:
        """The test sets, under names that no other set has. A head's sets all have its name in the config."""
        taken = {"train", *self.validation_sets}
        return {f"{name}_test" if name in taken else name: each for name, each in self.test_sets.items()}

    @property
    def all_sets(self) -> dict[str, Dataset]:
        training = self.get("training_dataset")
        return ({} if training is None else {"train": training}) | self.validation_sets | self.test_sets_as_scored


def find_config(name: str | Path) -> Path:
    """Return the user's file of that name, or else the shipped config."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    package = Path(nnet.__file__).parent
    shipped = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    known = {f"configs/{file.relative_to(shipped).as_posix()}": file for file in sorted(shipped.glob("*/*.py"))}
    if path.as_posix() in known:
        return known[path.as_posix()]
    raise UserError(f"{name}: no such config.{suggestion(str(name), known)} The shipped ones: {', '.join(known)}.")


def run_config(path: Path, options: Options, seed: int, source: bytes | None = None, name: str = MODULE_NAME) -> Config:
    """Run the file at `path`, or `source` as if it were that file."""
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a config called `ase.py` or `random.py` hides no library
    module = ModuleType(name)
    module.__file__ = str(path.absolute())
    sys.modules[name] = module  # pickle and dataclasses look a class's module up by name
    seed_everything(seed)
    with options_in_force(options):
        try:
            source = path.read_bytes() if source is None else source
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        except DataError:
            raise
        except (Exception, SystemExit) as error:
            raise UserError(_explain(error, path)) from None
    if "training_dataset" in vars(module):
        vars(module)["training_dataset"] = as_training_set(module.training_dataset)
    return Config(path, source, vars(module), options)


def _explain(error: BaseException, path: Path) -> str:
    """Show the config's own line, and the line in a file beside it if the error came from there."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == str(path.absolute())][-1:]
    beside = [frame for frame in frames if Path(frame.filename).resolve().parent == path.resolve().parent][-1:]
    places = [(frame.filename, frame.lineno, frame.line) for frame in own + [f for f in beside if f not in own]]
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno, error.text))
        cause = f"{type(error).__name__}: {error.msg}"
    if not places:
        return f"{path}: {cause}"
    (file, number, line), *deeper = places
    lines = [f"{path if file == str(path.absolute()) else file}, line {number}: {cause}", f"    {(line or '').strip()}"]
    for file, number, line in deeper:
        lines += [f"  in {file}, line {number}:", f"    {(line or '').strip()}"]
    return "\n".join(lines)
