"""What a later command takes from an earlier run's checkpoint or `run.json`."""

import os
from collections.abc import Mapping
from typing import Any

from nnet.options import EarlierRun


def earlier_run_of(record: Mapping[str, Any]) -> EarlierRun:
    split = record.get("remembered", {}).get("split") or None
    training_size = record["training"]["data"]["size"] if record.get("training") else None
    # Only the command line records this. What Python wrote is known by its version, or by what it continued.
    version = record.get("nnet") or record.get("versions", {}).get("nnet")
    is_old = version == "0.1.0" or (record.get("training") or {}).get("legacy", False)
    of_first_release = record.get("remembered", {}).get("of_first_release", is_old)
    return EarlierRun(record.get("architecture"), split, training_size, of_first_release, option_values(record))


def option_values(record: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A file of `model.save` has no options. Only one of the first release is known to be older than any new ones."""
    if record.get("remembered") or record.get("options"):
        return dict(record.get("options", {}))
    return {} if record.get("nnet") == "0.1.0" else None


def remembered_options(earlier: Mapping[str, Any], with_defaults: bool) -> dict[str, str]:
    """Return the options typed for an earlier run, as text that means the same here.

    A resume leaves the defaults to the config, so that edits apply. Scoring takes them too, because one default may
    follow another option: new data must not change the size of the network.
    """
    remembered = earlier.get("remembered", {})
    if not remembered and with_defaults and (saved := earlier.get("architecture", {}).get("options")):
        return dict(saved)  # a file of `model.save`
    values = earlier.get("options", {})
    defaults = {name: str(value) for name, value in values.items() if with_defaults and value is not None}
    moved = remembered.get("absolute_paths", {}) if remembered.get("typed_in") != os.getcwd() else {}
    return defaults | remembered.get("options", {}) | moved
