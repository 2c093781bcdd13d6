"""The names of a config that look meant for nnet, but that neither nnet nor the config itself reads."""

import ast
import difflib
import dis
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from nnet.training.settings import Trait, settings_with

READ_BY_NNET = (
    *("model", "optimizer", "scheduler", "callbacks", "ema_tau"),
    *("training_dataset", "evaluation_dataset", "test_dataset", "relaxation_dataset"),
    *("callback_path", "callback_tag", "datetime_callback"),
    *settings_with(Trait.IN_CONFIG),
)

_DATA = ("dataset", "datasets", "set", "data", "ds", "loader", "dataloader")
# What other trainers call the names that nnet reads.
_SYNONYMS = {
    "training_dataset": [f"{split}_{noun}" for split in ("train", "training") for noun in _DATA],
    "evaluation_dataset": [
        f"{split}_{noun}" for split in ("val", "valid", "validation", "eval", "evaluation") for noun in _DATA
    ],
    "test_dataset": [f"{split}_{noun}" for split in ("test", "testing") for noun in _DATA],
    "epochs": ["max_epochs", "num_epochs", "n_epochs", "max_num_epochs"],
    "batch_size": ["bs", "train_batch_size"],
    "optimizer": ["opt", "optim", "optimiser"],
    "scheduler": ["schedule", "sched", "lr_scheduler", "lr_schedule"],
    "ema_tau": ["ema", "ema_decay"],
    "accumulated_steps": ["accumulate_grad_batches", "gradient_accumulation_steps", "accumulation_steps"],
    "patience": ["early_stopping", "early_stopping_patience"],
    "step_log_period": ["log_every_n_steps", "log_interval"],
    "eval_period_epoch": ["check_val_every_n_epoch"],
    "eval_period_step": ["val_check_interval"],
    "eval_steps": ["limit_val_batches"],
    "steps_per_epoch": ["limit_train_batches"],
    "precision": ["amp", "mixed_precision"],
    "callback_path": ["default_root_dir", "output_dir", "log_dir"],
}
_CURES = {
    "Pass --seed.": ["seed", "random_seed"],
    "Pass --max_steps.": ["max_steps"],
    "Pass --compile.": ["compile"],
    "Pass --wandb.": ["wandb"],
    "Pass --load_last, or -i with a checkpoint.": ["load_last", "resume", "checkpoint", "ckpt_path"],
    "Pass --detect_anomaly.": ["detect_anomaly"],
    "nnet takes every GPU. Pass --world_size or --cpu.": ["world_size", "device", "devices", "gpus", "accelerator"],
    "Give it to the optimiser, as in nnet.AdamW(lr=...).": ["lr", "learning_rate"],
    "Give it to the optimiser.": ["weight_decay", "momentum", "betas"],
    "Give it to the schedule.": ["warmup_epochs", "warmup_steps"],
    "Give the model clip_norm=.": ["clip_norm", "gradient_clip_val", "grad_clip", "clip_grad_norm", "max_grad_norm"],
    "Make it an attribute of the dataset.": ["shuffle", "num_workers", "collate_fn", "persistent_workers"],
    "Give each evaluation set its own batch_size.": ["val_batch_size", "eval_batch_size", "valid_batch_size"],
    "Give it to the model, as in nnet.models.Supervised(module, loss, metrics).": [
        *("loss", "loss_fn", "criterion", "metrics")
    ],
    "Set model.main_metric and model.higher_is_better.": ["main_metric", "higher_is_better", "monitor"],
}


def unread_names(source: bytes) -> set[str]:
    """Return the names that a config assigns and never reads. A function's own variables do not count as reading."""
    tree = ast.parse(source)
    assigned = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                assigned |= {part.id for part in ast.walk(target) if isinstance(part, ast.Name)}
    assigned |= {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return assigned - set(_globals_read(compile(tree, "config", "exec", dont_inherit=True)))


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_NAME", "LOAD_GLOBAL"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def meant_name(name: str) -> str | None:
    """Return the name that nnet reads, of which this one is a synonym or a misspelling."""
    name = name.lower()
    if synonym_of := next((read for read, synonyms in _SYNONYMS.items() if name in synonyms), None):
        return synonym_of
    return next(iter(difflib.get_close_matches(name, READ_BY_NNET, n=1, cutoff=0.82)), None)


def ignored_names(names: Mapping[str, Any], unread: set[str]) -> dict[str, str]:
    """Return each name that looks meant for nnet and has no effect, with its cure."""
    cures = {}
    for name, value in names.items():
        if name not in unread or name in READ_BY_NNET or name.startswith("_") or value is None:
            continue
        if cure := next((cure for cure, known in _CURES.items() if name.lower() in known), None):
            cures[name] = cure
        elif (meant := meant_name(name)) and names.get(meant) is not value:
            cures[name] = f"nnet reads `{meant}`."
    return cures
