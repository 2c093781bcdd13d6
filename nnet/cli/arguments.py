"""The command line. This module imports nothing slow, so `--help` answers at once."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import zip_longest
from typing import Any, NoReturn

from nnet import __version__
from nnet.cli.modes import MODES
from nnet.errors import UserError


@dataclass(frozen=True)
class Command:
    config: str | None
    mode: str
    flags: dict[str, Any]  # only those that were typed
    options: dict[str, str]  # name=value


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def seed(text: str) -> int | str:
    """Return a number, or the checked text of a sweep's several."""
    numbers = [int(part) for part in text.split(",")]
    return numbers[0] if len(numbers) == 1 else text


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="nnet",
        usage="%(prog)s -c CONFIG [--mode MODE] [flags] [name=value ...]",
        description="Train or score the experiment that a config describes. -c CONFIG --help lists its options.",
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    switch: dict[str, Any] = {"action": "store_true"}
    number: dict[str, Any] = {"type": int, "metavar": "N"}

    add = parser.add_argument
    add("-c", "--config", help="the experiment: a Python file, or a shipped one such as configs/oc20/equiformer.py")
    add(
        "-m",
        "--mode",
        choices=MODES,
        metavar="MODE",
        help="; ".join(f"{name} {mode.help}" for name, mode in MODES.items()),
    )
    add("-h", "--help", **switch, help="show this help")
    add("--version", action="version", version=f"nnet {__version__}")

    add = parser.add_argument_group("checkpoints").add_argument
    add("--load_last", **switch, help="resume from the last checkpoint, or start fresh if there is none")
    add("-i", "--checkpoint", metavar="NAME_OR_PATH", help="the checkpoint to resume or use, such as best")
    add("--no_strict", **switch, help="load the checkpoint's weights that fit the model, and list the rest")
    add("--saving_period_step", **number, help="save a checkpoint every N steps (0: never)")
    add("--saving_period_epoch", **number, help="save a checkpoint every N epochs (default 1)")
    add(
        "--saving_period_minutes",
        type=float,
        metavar="M",
        help="save a checkpoint at least every M minutes (default 15)",
    )

    add = parser.add_argument_group("run folder").add_argument
    add("--callback_path", metavar="DIR", help="the run folder (default: callbacks/<family>/<name>)")
    add("--callback_tag", metavar="TAG", help="use a subfolder of this name as the run folder")
    add("--datetime_callback", **switch, help="use a dated subfolder as the run folder; later commands take the newest")

    add = parser.add_argument_group("processes").add_argument
    add("--cpu", **switch, help="use no GPU")
    add("--world_size", **number, help="the number of processes (default: one per GPU, or 1 on a CPU)")
    add("-d", "--distributed", "--parallel", **switch, help="run one process per GPU, which is the default")
    add(
        "--backend", choices=("nccl", "gloo"), help="torch.distributed's backend (default: nccl on GPUs, gloo on a CPU)"
    )
    add("-j", "--num_workers", **number, help="loader workers per process (default: up to 4 on a GPU, 0 on a CPU)")

    add = parser.add_argument_group("loop").add_argument
    add("--seed", type=seed, metavar="N", help="the random seed (default 0); with --sweep, also a list such as 0,1,2")
    add("--max_steps", **number, help="stop and save after step N; the learning-rate schedule is unchanged")
    add("--steps_per_epoch", **number, help="the steps in an epoch (default: one pass over the training set)")
    add("--eval_steps", **number, help="score only a fixed subset of N batches of each evaluation set")
    add("--eval_period_step", **number, help="validate every N steps (0: never)")
    add("--eval_period_epoch", **number, help="validate every N epochs (default 1)")
    add("--step_log_period", **number, help="log the training loss every N steps (default 10)")
    add("--patience", **number, help="stop early once N validations in a row bring no new best (0: never)")
    add(
        "--compile",
        choices=("auto", "on", "off"),
        help="whether to use torch.compile (default: auto, which compiles long runs)",
    )
    add("--detect_anomaly", **switch, help="find the operation behind a NaN; slow")

    add = parser.add_argument_group("evaluation, prediction, relaxation and report").add_argument
    add("--input", metavar="PATH", help="the file, folder or glob to work on (default: the config's own datasets)")
    add("--frames", **number, help="the number of frames in a scene's fly-around (default 60)")
    add("--resolution", metavar="WxH", help="the size of a scene's renders, as 1280x720, or their longer side alone")
    add(
        "--fmax",
        type=float,
        metavar="F",
        help="a relaxation has converged once all forces are below F eV/Å (default 0.05)",
    )
    add("--relaxation_steps", **number, help="the most relaxation steps for one structure (default 200)")
    add(
        "--max_move",
        type=float,
        metavar="D",
        help="the furthest an atom moves in a relaxation step, in Å (default 0.04)",
    )
    add("--trajectories", **switch, help="also write every step of each relaxation")
    add(
        "--md_steps",
        **number,
        help="the steps of dynamics in the report (default 20000, or five minutes; 0 skips them)",
    )

    add = parser.add_argument_group("memory").add_argument
    add("--precision", metavar="{fp32,tf32,bf16,fp16}", help="the precision of matrix products (default fp32)")
    add("--micro_batch_budget", **number, help="the most edges, or the model's own unit of cost, in one micro-batch")
    add("--activation_checkpointing", **switch, help="recompute activations in the backward pass, to save memory")

    add = parser.add_argument_group("clusters").add_argument
    add("--sweep", **switch, help="train every combination of values such as lr=1e-4,4e-4")
    add("--submit", **switch, help="run as a SLURM job that saves and requeues at its time limit")
    add("--partition", metavar="NAME", help="the SLURM partition (default: the cluster's)")
    add("--nodes", **number, help="the SLURM job's number of nodes (default 1)")
    add("--gpus", **number, help="the SLURM job's GPUs per node (default 1; 0 with --cpu)")
    add("--memory", metavar="GB", help="the SLURM job's memory per node, in GB (default: the cluster's)")
    add(
        "--time",
        metavar="LIMIT",
        help="the SLURM job's time limit, such as 12h or 1-00:00:00 (default: the partition's)",
    )
    add("--slurm", action="append", metavar="NAME=VALUE", help="another option of sbatch; repeat for more")

    add = parser.add_argument_group("other").add_argument
    add("--wandb", **switch, help="also log to Weights & Biases, in one run across resumes")
    add("--show_dict", **switch, help="print the name and shape of every weight")
    add("--show_modules", **switch, help="print the model's tree of modules")
    return parser


def _unknown_flag(flag: str, value: str | None, parser: argparse.ArgumentParser) -> UserError:
    # All flags share their dashes, so only the words are compared.
    flags = {each.lstrip("-"): each for each in parser._option_string_actions}
    word = flag.lstrip("-").replace("-", "_")
    nearest = get_close_matches(word.lower(), flags, n=1, cutoff=0.75)
    hint = f" Did you mean '{flags[nearest[0]]}'?" if nearest else ""
    value = value if value and "=" not in value and not value.startswith("--") else "VALUE"
    return UserError(
        f"unknown flag {flag}.{hint} A config's options are written name=value, as in {word}={value}. See --help."
    )


def parse(words: Sequence[str]) -> Command:
    parser = build_parser()
    parsed, rest = parser.parse_known_args(words)
    options = {}
    for word, following in zip_longest(rest, rest[1:]):
        name, equals, value = word.partition("=")
        if name.startswith("-"):
            raise _unknown_flag(name, value or following, parser)
        if not equals or not name:
            raise UserError(f"unexpected '{word}'. Write options as name=value without spaces, and quote any glob.")
        options[name] = value
    flags = vars(parsed)
    return Command(flags.pop("config", None), flags.pop("mode", "training"), flags, options)
