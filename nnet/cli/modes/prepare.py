"""`--mode pass`: download, convert and check everything, and write nothing to the run folder."""

import logging

from nnet.cli.resolve import ResolvedCommand
from nnet.experiments.config import Config
from nnet.training.data.attributes import attributes_of
from nnet.training.data.sources import is_generated, open_source

log = logging.getLogger(__name__)


def run(command: ResolvedCommand, config: Config) -> None:
    model = config.model
    config.warn_of_ignored_names()
    if command.collects_labels:
        from nnet.cli.active_learning import checked_inputs

        starts, _ = checked_inputs(command, config, builds_teacher=True)
        log.info("structures: %d, of up to %d atoms", len(starts), max(map(len, starts)))
        log.info("Ready. The run folder is %s", command.folder)
        return
    to_relax = {f"relaxation {name}": each for name, each in config.relaxation_sets.items() if not is_generated(each)}
    to_open = config.all_sets | to_relax
    sources = {}
    for name, dataset in to_open.items():
        sources[name] = open_source(dataset, f"the dataset '{name}'", needs_size=False)
        log.info("%s: %s", name, sources[name])
    for name in config.all_sets:
        dataset = sources[name].dataset
        if not attributes_of(dataset).labelled:
            continue
        if name == "train":
            model.prepare(dataset)
        else:
            model.check(dataset)
    model.summary()
    log.info("Ready. The run folder is %s", command.folder)
