import re

import pytest
from harness import ROOT

from nnet.cli.arguments import build_parser
from nnet.experiments.config import run_config
from nnet.options import Options

CONFIGS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("configs/*/*.py"))


def stands_alone(text):
    """Tell a help line from an empty one, and from one that leans on its neighbour or continues its own name."""
    return bool(text) and not re.match(r"(likewise|ditto|of|default)\b", text)


@pytest.mark.parametrize("config", CONFIGS)
def test_every_option_of_a_shipped_config_has_a_help_line_that_stands_alone(config):
    options = run_config(ROOT / config, Options({}, only_help=True), seed=0).options.declared
    assert options
    assert not [name for name, option in options.items() if not stands_alone(option.help)]


def test_every_flag_has_a_help_line_that_stands_alone():
    flags = build_parser()._actions
    assert flags
    assert not [flag.option_strings[-1] for flag in flags if not stands_alone(flag.help)]
