"""The table of modes. A mode's module is imported only when it runs, so that `--help` stays quick."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    """`module` is in this folder. It has `run(command, config)`, which every process calls.

    It may also have `check(command, config)`, which raises what can be known before any download, process or job.
    """

    module: str
    help: str
    uses_weights: bool = False  # of a checkpoint, never random ones
    flags: tuple[str, ...] = ()  # those that only some modes take


MODES = {
    "training": Mode("train", "trains, and is the default"),
    "evaluation": Mode("evaluate", "scores the validation and test sets", uses_weights=True, flags=("input",)),
    "prediction": Mode("predict", "writes predictions", uses_weights=True, flags=("input", "frames", "resolution")),
    "relaxation": Mode(
        "relax",
        "relaxes structures",
        uses_weights=True,
        flags=("input", "fmax", "relaxation_steps", "max_move", "trajectories"),
    ),
    "report": Mode(
        "report",
        "writes an HTML page on a potential or a model of proteins",
        uses_weights=True,
        flags=("input", "md_steps"),
    ),
    "export": Mode("export", "writes a potential for LAMMPS, or a scene's mesh", uses_weights=True, flags=("input",)),
    "compute_stats": Mode("statistics", "describes the datasets", flags=("input",)),
    "pass": Mode("prepare", "only downloads, converts and checks the data"),
}
