"""The `nnet` command: its help, its errors and its exit status."""

import signal
import sys
from collections.abc import Sequence

from nnet.cli.arguments import Command, build_parser, parse
from nnet.errors import UserError
from nnet.options import Options
from nnet.signals import Stopped


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line. Return 0 when done, 2 for the user's mistake, and another status for anything else."""
    # Every file is whole or absent, so Ctrl-C may end the process on the spot. Libraries swallow a KeyboardInterrupt.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        command = parse(sys.argv[1:] if words is None else words)
        if command.flags.get("help"):
            print(_help(command))
            return 0
        if command.config is None:
            raise UserError("no config. Try: nnet -c configs/oc20/equiformer.py, or see --help.")
        from nnet.cli.dispatch import dispatch  # imports torch
        from nnet.files import full_disk_explained

        with full_disk_explained():
            return dispatch(command)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Stopped as stopped:
        return 128 + stopped.signal
    finally:
        signal.signal(signal.SIGINT, on_interrupt)


def _help(command: Command) -> str:
    text = build_parser().format_help()
    if command.config is None:
        return text
    from nnet.experiments.config import find_config, run_config

    config = run_config(find_config(command.config), Options(command.options, only_help=True), seed=0)
    lines = [text, f"options of {command.config}:"]
    for name, option in config.options.declared.items():
        choices = f" ({', '.join(map(str, option.choices))})" if option.choices else ""
        default = "" if option.default is None else option.default
        lines.append(f"  {f'{name}={default}':<24} {option.help}{choices}")
    return "\n".join(line.rstrip(" ") for line in lines)
