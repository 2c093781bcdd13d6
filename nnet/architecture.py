"""How a checkpoint describes a model: stable names and plain arguments, never module paths."""

import textwrap
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict


class ArchitectureSpec(TypedDict):
    name: str
    built_in: bool  # False for a user's class, which only its config can build
    arguments: dict[str, Any]  # fix the function that the weights compute
    settings: dict[str, Any]  # may change between two runs on the same weights: dropout, loss weights
    parts: dict[str, "ArchitectureSpec"]  # arguments that are modules themselves
    class_name: NotRequired[str]  # of a user's subclass that states a `NAME`. The first release saved either


class HasArchitectureSpec:
    """Lets a model or a network describe itself in a checkpoint.

    A built-in class states a `NAME`, which models/registry.py lists, and its constructor fills in the two dicts.
    A class that only inherits its `NAME`, or has no dicts, is the user's own.
    """

    NAME: str
    _spec_parts: tuple[str, ...] = ()  # the attributes that have a spec of their own
    _spec_arguments: dict[str, Any]
    _spec_settings: dict[str, Any]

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
        return spec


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
