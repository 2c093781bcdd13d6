"""How a checkpoint describes a model: stable names and plain arguments, never module paths."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, TypedDict


class ArchitectureSpec(TypedDict):
    name: str
    built_in: bool  # False for a user's class, which only its config can build
    arguments: dict[str, Any]  # fix the function that the weights compute
    settings: dict[str, Any]  # may change between two runs on the same weights: dropout, loss weights
    parts: dict[str, "ArchitectureSpec"]  # arguments that are modules themselves
    class_name: NotRequired[str]  # of a user's subclass that states a `NAME`. The first release saved either
    kept: NotRequired[dict[str, Any]]  # the value of each of `_changed_defaults`, which a resume takes from here


class HasArchitectureSpec:
    """Lets a model or a network describe itself in a checkpoint.

    A built-in class states a `NAME`, which models/registry.py lists, and its constructor fills in the two dicts.
    A class that only inherits its `NAME`, or has no dicts, is the user's own.

    To change a default without changing the runs that have begun, make it a class attribute `_name` with the new
    value, and give `_changed_defaults[name]` the old one, beside the entries of the base class. A resumed run then
    keeps the value that it began with.
    """

    NAME: str
    _spec_parts: tuple[str, ...] = ()  # the attributes that have a spec of their own
    _spec_arguments: dict[str, Any]
    _spec_settings: dict[str, Any]
    _changed_defaults: Mapping[str, Any] = {}  # what a run had whose checkpoint lacks the name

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
        return spec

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


def differences(saved: ArchitectureSpec, current: ArchitectureSpec) -> Iterator[str]:
    """Name everything that makes two specs different architectures."""
    if saved["name"] not in (current["name"], current.get("class_name")):
        yield f"it holds {saved['name']}, not {current['name']}"
        return
    # An argument that the checkpoint lacks is newer than it, and defaults to the old behaviour.
    for name, value in saved["arguments"].items():
        if value != current["arguments"].get(name):
            yield f"{name} is {_short(value)} there and {_short(current['arguments'].get(name))} here"
    for name, part in saved["parts"].items():
        yield from differences(part, current["parts"][name])


def _short(value: Any) -> str:
    return textwrap.shorten(repr(value), 80, placeholder=" ...")


def all_settings(spec: ArchitectureSpec) -> dict[str, Any]:
    settings = dict(spec["settings"])
    for part in spec["parts"].values():
        settings |= all_settings(part)
    return settings
