"""How a checkpoint describes a model: stable names and plain arguments, never module paths."""

import textwrap
from collections.abc import Iterator
from typing import Any, TypedDict


class ArchitectureSpec(TypedDict):
    name: str
    built_in: bool  # False for a user's class, which only its config can build
    arguments: dict[str, Any]  # fix the function that the weights compute
    settings: dict[str, Any]  # may change between two runs on the same weights: dropout, loss weights
    parts: dict[str, "ArchitectureSpec"]  # arguments that are modules themselves


def spec_of_own_class(instance: object) -> ArchitectureSpec:
    return ArchitectureSpec(name=type(instance).__name__, built_in=False, arguments={}, settings={}, parts={})


def spec_of_network(network: object, arguments: dict[str, Any], settings: dict[str, Any]) -> ArchitectureSpec:
    """For a family of built-in classes that each state a `NAME`. One that only inherits it is a user's subclass."""
    if "NAME" not in (own := vars(type(network))):
        return spec_of_own_class(network)
    return ArchitectureSpec(name=own["NAME"], built_in=True, arguments=arguments, settings=settings, parts={})


def differences(saved: ArchitectureSpec, current: ArchitectureSpec) -> Iterator[str]:
    """Name everything that makes two blueprints different architectures."""
    if saved["name"] != current["name"]:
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
