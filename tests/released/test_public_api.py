"""The first promise: a program or config written against a release keeps working.

The three files beside this one list what has been released. No line is ever taken out of them.
"""

import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest
import torch

import nnet
import nnet.cli

HERE = Path(__file__).parent


def lines_of(name):
    return [line for line in (HERE / name).read_text().splitlines() if line and not line.startswith("#")]


NAMES = {line.partition("(")[0]: line.partition("(")[2].removesuffix(")") for line in lines_of("names.txt")}
OPTIONS = tomllib.loads((HERE / "options.toml").read_text())


def breaks(released, current):
    """List the ways in which a call that fitted the released signature may fail or mean something else now."""
    found, now = [], current.parameters
    for place, (name, old) in enumerate(released.parameters.items()):
        if old.kind is old.VAR_KEYWORD:
            continue  # the tests on forwarded keywords name these
        if name not in now:
            found.append(f"{name} is gone")
        elif old.kind is old.POSITIONAL_OR_KEYWORD and (list(now).index(name), now[name].kind) != (place, old.kind):
            found.append(f"{name} has moved")
        elif old.default is not old.empty and old.default != now[name].default:
            found.append(f"{name} has another default")
    for name, new in now.items():
        is_required = new.default is new.empty and new.kind not in (new.VAR_KEYWORD, new.VAR_POSITIONAL)
        if is_required and name not in released.parameters:
            found.append(f"{name} is new and has no default")
    return found


def signature_of(arguments):
    return inspect.signature(eval(f"lambda {arguments}: None"))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("a, b=1, d=0, *, c=2, e=3", []),
        ("a, *, c=2", ["b is gone"]),
        ("a, *, b=1, c=2", ["b has moved"]),
        ("a, b=1, *, c=3", ["c has another default"]),
        ("a, b=1, *, c=2, d", ["d is new and has no default"]),
    ],
)
def test_the_comparison_of_signatures_finds_each_kind_of_break(current, expected):
    assert breaks(signature_of("a, b=1, *, c=2"), signature_of(current)) == expected


def test_every_released_name_takes_its_released_arguments():
    found = {}
    for name, arguments in NAMES.items():
        current = pkgutil.resolve_name(name)
        if arguments and (changes := breaks(signature_of(arguments), inspect.signature(current))):
            found[name] = changes
    assert not found


def test_every_public_name_and_shipped_config_is_pinned():
    modules = nnet, nnet.datasets, nnet.models, nnet.networks, nnet.testing
    assert {f"{module.__name__}.{name}" for module in modules for name in module.__all__} <= NAMES.keys()
    root = HERE.parent.parent
    assert {path.relative_to(root).as_posix() for path in root.glob("configs/*/*.py")} == OPTIONS.keys()


def test_every_released_flag_is_accepted(capsys):
    refused = [line for line in lines_of("flags.txt") if nnet.cli.main([*line.split(), "--help"])]
    assert not refused, capsys.readouterr().err
    assert nnet.cli.main(["--no_such_flag", "--help"]) == 2
    with pytest.raises(SystemExit, match="0"):
        nnet.cli.main(["--version"])


@pytest.mark.parametrize("config", OPTIONS)
def test_a_released_config_has_its_options_with_their_defaults_and_choices(config, capsys):
    assert nnet.cli.main(["-c", config, "--help"]) == 0
    listed = capsys.readouterr().out.partition(f"options of {config}:")[2]
    entries = dict(re.findall(r"^  (\w+)=(.*(?:\n {3,}.*)*)", listed, re.MULTILINE))
    for name, option in OPTIONS[config].items():
        default, _, explanation = entries[name].partition(" ")
        assert default.strip() == str(option.get("default", "")), name
        choices = re.findall(r"[\w.]+", explanation.rpartition("(")[2])
        assert {str(choice) for choice in option.get("choices", ())} <= set(choices), name


def test_keywords_that_are_passed_on_are_still_accepted():
    loading = {"num_workers": 0, "collate_fn": None, "persistent_workers": False}
    keys = {"units": "eV", "forces_key": "F", "stress_key": "S", "virial_key": "V"}
    for dataset, data in ((nnet.datasets.OC20, "sample"), (nnet.datasets.QM9, "qm9"), (nnet.datasets.MD17, "md17")):
        assert dataset(data, "train", batch_size=3, shuffle=False, **loading, **keys).batch_size == 3
    calculations = nnet.datasets.Calculations("data.xyz", energy_key="E", target=None, **loading, **keys)
    assert calculations.training.num_workers == calculations.validation.num_workers == 0 and calculations.test is None

    training = {"optimizer": nnet.SGD(), "schedule": nnet.WarmupCosine(), "clip_norm": 2.0}
    graph = {"radius": 8.0, "most_in_radius": 16, "nearest": 5, "least_apart": 3}
    atoms = nnet.networks.GauntNet(blocks=1, force_head=True)
    models = [
        nnet.models.ForceField(atoms, **training),
        nnet.models.Property(atoms, target="gap", **training),
        nnet.models.RelaxedEnergy(atoms, **training),
        nnet.models.RelaxedPositions(atoms, **training),
        nnet.models.ProteinClassifier(nnet.networks.GearNet(blocks=1, channels=4, **graph), 2, **training),
        nnet.models.MultiviewContrast(nnet.networks.GearNetIEConv(blocks=1, channels=4, **graph), **training),
        nnet.models.SelfPrediction(nnet.networks.GearNet(blocks=1, channels=4), "angle", **training),
        nnet.models.ViewSynthesis(nnet.networks.NeRF(), **training),
    ]
    assert all(model.clip_norm == 2.0 for model in models)


def test_fit_takes_its_released_settings_and_gives_callbacks_the_released_run(tmp_path):
    class Line(nnet.Model):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def losses(self, batch):
            return {"error": self.layer(batch).square().sum()}

    class Watch(nnet.Callback):
        def on_end(self, run):
            run.log("watch", {"value": 1.0})
            self.seen = run.model, run.step, run.epoch, run.path, run.is_main

    settings = {"epochs": 1, "seed": 1, "accumulated_steps": 1, "micro_batch_budget": 0, "precision": "fp32"}
    settings |= {"activation_checkpointing": False, "patience": 0, "max_steps": 2, "steps_per_epoch": 3}
    settings |= {"eval_steps": 1, "eval_period_step": 0, "eval_period_epoch": 1, "step_log_period": 1}
    settings |= {"saving_period_step": 0, "saving_period_epoch": 1, "saving_period_minutes": 1.0}
    settings |= {"num_workers": 0, "worker_init_fn": None, "compile": "off", "detect_anomaly": False}
    settings |= {"callback_path": tmp_path, "load_last": False, "checkpoint": None, "no_strict": False, "wandb": False}
    model, watch = Line(), Watch()
    model.fit([torch.ones(1)] * 4, callbacks=[watch], **settings)
    assert watch.seen == (model, 2, 1, tmp_path, True)
