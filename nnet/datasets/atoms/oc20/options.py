"""The command-line options that choose the data of an OC20 config."""

from typing import Any

from nnet.datasets.atoms.oc20.dataset import CHOICES, OC20
from nnet.datasets.atoms.oc20.layout import SAMPLE
from nnet.errors import UserError, one_of
from nnet.options import option

OFFICIAL_SIZES = {"s2ef": "200k, 2M, 20M or all", "is2re": "10k, 100k or all"}
LABEL_HELP = {
    "energy": "which energy to learn; auto is the adsorption energy where the files allow it",
    "energy_key": "name of the energy to learn in your files",
    "forces_key": "name of the forces in your files",
}
MIN_RELAXATION_BATCH_SIZE = 32


class OC20Options:
    """Declare a config's options `data=`, `train=`, `val=` and `test=`, and build the `OC20` sets that they name.

    Args:
        task: `"s2ef"` (structure to energy and forces) or `"is2re"` (initial structure to relaxed energy).
        **labels: Any of `energy`, `energy_key` and `forces_key`, as for `OC20`. Each one that is given becomes an
            option too, with the given value as its default.

    Attributes:
        data: The value of `data=`.
        on_sample: Whether the run trains on the generated sample.

    Example:
        ```python
        oc20 = nnet.datasets.OC20Options("s2ef", energy="auto")
        training_dataset, evaluation_dataset, test_dataset = oc20.datasets(batch_size=8)
        ```
    """

    def __init__(self, task: str = "s2ef", **labels: str | None) -> None:
        one_of("task", task, CHOICES["task"])
        self.data: str = option(
            "data",
            SAMPLE,
            help=f"sample (generated); {OFFICIAL_SIZES[task]} (downloaded); or your folder, file or glob",
        )
        train = option("train", None, help="a file, folder or glob to train on, in place of the training set of data=")
        val = option("val", None, help="a path to validate on, a part such as val_ood_ads, or official for all four")
        test = option("test", None, help="a path to test on or to predict, or official for OC20's four test sets")
        self.on_sample: bool = self.data == SAMPLE and train is None
        self._arguments: dict[str, Any] = {"task": task, "train": train, "val": val, "test": test}
        for name, default in labels.items():
            one_of("a keyword of OC20Options", name, tuple(LABEL_HELP))
            self._arguments[name] = option(name, default, help=LABEL_HELP[name], choices=CHOICES.get(name))

    def datasets(self, batch_size: int) -> tuple[OC20, dict[str, OC20], dict[str, OC20]]:
        """Build the training, validation and test sets.

        Args:
            batch_size: Structures per step, over all processes.

        Returns:
            The shuffled training set, the validation sets by name, and the test sets by name, which may be none.
        """
        if batch_size < 1:
            raise UserError("batch_size must be at least 1.")
        return (
            OC20(self.data, "train", **self._arguments, batch_size=batch_size, shuffle=True),
            OC20.parts(self.data, "val", **self._arguments, batch_size=batch_size),
            OC20.parts(self.data, "test", **self._arguments, batch_size=batch_size),
        )

    def relaxation_dataset(self, batch_size: int) -> OC20 | None:
        """Declare the option `relax=`, and build the set of initial structures that it names.

        Args:
            batch_size: Structures to relax together. A smaller number than 32 is raised to 32.

        Returns:
            The set, or None if none is named. A run on the generated sample defaults to the sample's structures.
        """
        energy = self._arguments.get("energy", "auto")
        default = SAMPLE if self.on_sample and energy != "total" else None
        relax = option("relax", default, help="IS2RE structures to relax, unless --input is given: a path, or val_id")
        if relax is None:
            return None
        batch_size = max(batch_size, MIN_RELAXATION_BATCH_SIZE)
        return OC20(relax, "val", task="is2re", val=relax, energy=energy, batch_size=batch_size)
