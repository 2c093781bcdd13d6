"""How a checkpoint describes a model: stable names and plain arguments, never module paths."""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

# What any class may define without changing what its instances compute. A constructor is judged by what it leaves.
_CLASS_BOOKKEEPING = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__init__", "__repr__"}
_CLASS_BOOKKEEPING |= {"__firstlineno__", "__static_attributes__"}


class ArchitectureSpec(TypedDict):
    name: str
    built_in: bool  # False for a user's class, which only its config can build
    arguments: dict[str, Any]  # fix the function that the weights compute
    settings: dict[str, Any]  # may change between two runs on the same weights: dropout, loss weights
    parts: dict[str, "ArchitectureSpec"]  # arguments that are modules themselves
    class_name: NotRequired[str]  # of a user's subclass that states a `NAME`. The first release saved either
    kept: NotRequired[dict[str, Any]]  # the value of each of `_changed_defaults`, which a resume takes from here
    predicts_as: NotRequired[str]  # of a user's subclass that changes only training: the `NAME` of its built-in base
    own_modules: NotRequired[list[str]]  # of such a subclass: its attributes that are modules of the user's classes
    training_code: NotRequired[
        list[str]
    ]  # the user's methods and functions that training needs and predicting does not
    options: NotRequired[dict[str, str]]  # of the config that `nnet.load` built the model with
    source: NotRequired["SourceRecord"]  # of a model that was fine-tuned from a user's classes


class SourceRecord(TypedDict):
    """What another config needs to build a fine-tuning's source again, once the source's files are gone."""

    architecture: ArchitectureSpec
    options: dict[str, str]


class HasArchitectureSpec:
    """Lets a model or a network describe itself in a checkpoint.

    A built-in class states a `NAME`, which models/registry.py lists, and its constructor fills in the two dicts.
    A class that only inherits its `NAME`, or has no dicts, is the user's own.

    To change a default without changing the runs that have begun, make it a class attribute `_name` with the new
    value, and give `_changed_defaults[name]` the old one, beside the entries of the base class. A resumed run then
    keeps the value that it began with.

    A model whose only user code serves training opens without its config. There are two ways to say so:

    - `_training_only` lists the attributes that a user's subclass may override without changing a prediction.
    - `_training_functions()` names the user's functions among the constructor's arguments, such as "loss". The two
      dicts must leave those out, or hold a built-in value in their place.

    `_absent_training_code` then names what the opened model lacks. `fit` warns of it, and evaluation leaves out `loss`.
    """

    NAME: str
    _spec_parts: tuple[str, ...] = ()  # the attributes that have a spec of their own
    _spec_arguments: dict[str, Any]
    _spec_settings: dict[str, Any]
    _changed_defaults: Mapping[str, Any] = {}  # what a run had whose checkpoint lacks the name
    _training_only: Collection[str] = ()
    _absent_training_code: Sequence[str] = ()
    _config_options: dict[str, str] | None = None
    _source_record: SourceRecord | None = None

    def _training_functions(self) -> list[str]:
        """Name the arguments that hold functions of the user's which only training and its `loss` call."""
        return []

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Override this where a config may change the values after the constructor."""
        return getattr(self, "_spec_arguments", {}), getattr(self, "_spec_settings", {})

    def architecture_spec(self) -> ArchitectureSpec:
        arguments, settings = self._arguments_and_settings()
        parts = {name: getattr(self, name).architecture_spec() for name in self._spec_parts}
        built_in = "NAME" in vars(type(self)) and (hasattr(self, "_spec_arguments") or bool(parts))
        if not built_in and not parts:  # a user's network may do anything with the arguments of its base class
            arguments = {}
            settings = {}
        name = self.NAME if built_in else type(self).__name__
        spec = ArchitectureSpec(name=name, built_in=built_in, arguments=arguments, settings=settings, parts=parts)
        if built_in and not type(self).__module__.startswith("nnet."):
            spec["class_name"] = type(self).__name__
        if self._changed_defaults:
            spec["kept"] = {name: getattr(self, f"_{name}") for name in self._changed_defaults}
        if self._changes_only_training():
            spec["predicts_as"] = self._built_in_class().NAME
            spec["own_modules"] = self._own_modules()
        if code := self._training_code() or list(self._absent_training_code):
            spec["training_code"] = code
        if self._config_options:
            spec["options"] = self._config_options
        if self._source_record:
            spec["source"] = self._source_record
        return spec

    def _built_in_class(self) -> type["HasArchitectureSpec"]:
        """Return the nearest of nnet's own classes among the bases."""
        return next(each for each in type(self).__mro__ if _is_from(each, "nnet"))

    def _overridden(self) -> list[str]:
        """Name the attributes of the built-in base that the user's classes define anew."""
        base = self._built_in_class()
        own = {name for each in type(self).__mro__ if each not in base.__mro__ for name in vars(each)}
        own |= {name for name, value in vars(self).items() if callable(value) and callable(getattr(base, name, None))}
        return sorted(name for name in own - _CLASS_BOOKKEEPING if hasattr(base, name))

    def _changes_only_training(self) -> bool:
        base = self._built_in_class()
        if base is type(self) or not self._training_only or "NAME" not in vars(base):
            return False
        modules = self.modules()  # type: ignore[attr-defined]
        has_hooks = any(each._forward_hooks or each._forward_pre_hooks for each in modules)
        return not has_hooks and set(self._overridden()) <= {*self._training_only, "NAME"}

    def _own_modules(self) -> list[str]:
        children = self.named_children()  # type: ignore[attr-defined]
        own = [name for name, each in children if not _is_from(type(each), "nnet", "torch")]
        return [name for name in own if name not in (*self._spec_parts, *self._training_functions())]

    def _training_code(self) -> list[str]:
        methods = [name for name in self._overridden() if name in self._training_only]
        # Compilation puts a wrapper of `losses` on the instance, so only the class tells what the user wrote.
        base = self._built_in_class()
        methods = [name for name in methods if getattr(type(self), name) is not getattr(base, name)]
        return [*(name for name in methods if callable(getattr(base, name))), *self._training_functions()]

    def _note_training_code_of(self, saved: ArchitectureSpec) -> None:
        """Remember what trained the saved weights, unless this model brings training code of its own."""
        self._absent_training_code = () if self._training_code() else saved.get("training_code", ())

    def _keep_defaults_of(self, saved: ArchitectureSpec | None) -> None:
        """Take the values that the run in a checkpoint began with, or with None those of a new run."""
        for name, before in self._changed_defaults.items():
            value = getattr(type(self), f"_{name}") if saved is None else saved.get("kept", {}).get(name, before)
            setattr(self, f"_{name}", value)
        for name in self._spec_parts:
            getattr(self, name)._keep_defaults_of(saved and saved["parts"].get(name))

    def _effects_of_kept_defaults(self, dataset: Any) -> list[str]:
        """Say what a run on this training set does differently from a new one, because of the values that it keeps."""
        return [each for name in self._spec_parts for each in getattr(self, name)._effects_of_kept_defaults(dataset)]


def _is_from(kind: type, *packages: str) -> bool:
    return kind.__module__.partition(".")[0] in packages


def task_of(spec: ArchitectureSpec) -> str:
    """Return the name of the class that gives the same predictions, which is a built-in one where there is one."""
    return spec.get("predicts_as", spec["name"])


def differences(saved: ArchitectureSpec, current: ArchitectureSpec) -> Iterator[str]:
    """Name everything that makes two specs different architectures."""
    if saved["name"] not in (current["name"], current.get("class_name")) and task_of(saved) != task_of(current):
        yield f"it holds {saved['name']}, not {current['name']}"
        return
    # An argument that the checkpoint lacks is newer than it, and defaults to the old behaviour.
    for name, value in saved["arguments"].items():
        if value != current["arguments"].get(name):
            yield f"{name} is {_short(value)} there and {_short(current['arguments'].get(name))} here"
    for name, part in saved["parts"].items():
        if name in current["parts"]:
            yield from differences(part, current["parts"][name])
        else:
            yield f"it has {name}, which this model lacks"


def _short(value: Any) -> str:
    return textwrap.shorten(repr(value), 80, placeholder=" ...")


def all_settings(spec: ArchitectureSpec) -> dict[str, Any]:
    settings = dict(spec["settings"])
    for part in spec["parts"].values():
        settings |= all_settings(part)
    return settings
