"""Interatomic potentials: the energy, force and stress losses, with their metrics."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nnet.datasets.atoms.labels import voigt
from nnet.datasets.atoms.sample import as_sample, field_names, origin_of
from nnet.errors import UserError, one_of
from nnet.geometry.graph import AtomGraph
from nnet.models.atoms.base import MAX_CHECKED, AtomModel, per_structure
from nnet.models.atoms.batch import AtomBatch, Structure, make_batch, to_structure
from nnet.models.atoms.denoising import DeNS
from nnet.models.atoms.derivatives import differentiate, frozen_unless_training
from nnet.models.atoms.fields.inputs import ExtraInput, ExtraInputs, refuse_unread_inputs
from nnet.models.atoms.fields.targets import POOLINGS, ExtraTarget, ExtraTargets, for_each_target
from nnet.models.atoms.fields.values import Layout, head_of
from nnet.models.atoms.heads import Heads, heads_for, heads_in, names_from, with_rows
from nnet.models.atoms.losses import ExtraLoss, Loss, LossChoices, errors
from nnet.models.atoms.metrics import (
    POTENTIAL_UNITS,
    ROOT_MEAN_SQUARES,
    metrics_by_head,
    per_atom_display,
    potential_metrics,
    units_by_head,
)
from nnet.models.atoms.normaliser import of_atoms, of_head
from nnet.models.atoms.prediction import Prediction, checked_outputs
from nnet.models.atoms.priors import PhysicalLimits
from nnet.models.atoms.references import fit_energies, share_references, take_isolated_atoms, warn_of_several_states
from nnet.models.atoms.statistics import DatasetStatistics, first_sample, robust_rms
from nnet.models.atoms.tracing import flatten
from nnet.models.model import Model
from nnet.networks.atoms.base import AtomisticNetwork, AtomOutputs
from nnet.networks.precision import full_precision
from nnet.training.collate import to_device
from nnet.training.data.sources import describe
from nnet.training.display import Display
from nnet.training.evaluation import evaluating
from nnet.training.protocol import Dataset, FlatBatch, SumAndCount, device_of

log = logging.getLogger(__name__)

TERMS = ("energy", "forces", "stress", "denoising")


class ForceField(AtomModel):
    """An interatomic potential: it learns energies, forces and stress.

    The loss is a weighted sum of three mean errors, divided by the spread of the training energies: the absolute error
    of the energy, the length of the force error on free atoms, and the absolute error of the nine stress components.
    A sample's `label_weights` multiply its three errors.
    `predict` returns `energy` and `forces`. With gradient forces or a stress head, it adds ASE's six `stress`
    components for a structure that is periodic along all three axes. It returns extra targets under their names.

    If the training set's structures name several heads, by a `head` key or as a dict of sets, each head gets its own
    reference energies and readout. Every structure to predict must then name one, as in `atoms.info["head"]`.

    Args:
        network: A network on atoms, such as `nnet.networks.GauntNet()`.
        forces: "gradient" takes minus the gradient of the energy, which conserves energy. "direct" takes the
            network's force head, which is faster. None learns energies only.
        energy_weight: The weight of the energy error in the loss.
        force_weight: The weight of the force error in the loss.
        stress_weight: The weight of the stress error in the loss. It counts on periodic structures that have a
            stress, and needs gradient forces or a stress head.
        per_atom: Divide each energy error by the number of atoms, and add the metrics `energy_per_atom_mae`,
            `energy_per_atom_rmse`, `forces_rmse` and `stress_rmse`. The console then shows meV, and no metrics of OC20.
        physical_limits: Add two priors to the energy: the ZBL repulsion of nuclei at short range, and the energy of
            an isolated atom as it loses its neighbours. It needs gradient forces.
        missing: "error" refuses a structure that lacks its energy or forces. "mask" leaves it out of that term.
        denoising: A `DeNS`, to learn denoising as an auxiliary task.
        loss: The error function of every label. "l1" is described above. "mse" is the mean squared error of the
            components. "huber" is their mean absolute error, made quadratic below 0.01 eV, eV/Å or eV/Å³. A function of
            `(predicted, label)`, such as `torch.nn.HuberLoss(delta=0.1)`, gets each energy, force and stress in eV
            and Å as a batch of one, under `torch.vmap`.
        extra_losses: Further terms of the loss by name. Each is a function of `(predicted, batch)` that returns a sum
            over the batch, which nnet divides by the number of structures.
        extra_targets: The names of further labels to learn, such as `["charges", "dipole"]`. Each is a key or a column
            of the files, with a number or a vector. It counts on the structures that have it.
        extra_weight: The weight in the loss of an extra target's error, which is in units of the target's spread. A
            dict gives weights by name. The default is a tenth of `force_weight`.
        pooling: Whether an extra target of a whole structure is a "sum" or a "mean" over its atoms. A dict gives that
            by name. With "auto", a vector is a sum, and the training set decides for a number.
        extra_inputs: The names of keys or columns that the network is told, such as `["charge", "spin"]`. Every
            structure must have them.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.

    Attributes:
        extra_targets: Their names.
        extra_inputs: Their names.
        head_names: The names of the heads, once the model has seen its training set.

    Example:
        ```python
        model = nnet.models.ForceField(nnet.networks.GauntNet(), optimizer=nnet.Muon(lr=5e-3))
        ```
    """

    NAME = "force_field"
    _reads_heads = True
    _changed_defaults: Mapping[str, Any] = {**AtomModel._changed_defaults, "reads_heads": False}
    units: Mapping[str, str] = POTENTIAL_UNITS
    _root_mean_squares = ROOT_MEAN_SQUARES
    baseline = "zero forces, and a fitted energy per element"

    def __init__(
        self,
        network: AtomisticNetwork,
        *,
        forces: Literal["direct", "gradient"] | None = "gradient",
        energy_weight: float = 1.0,
        force_weight: float = 50.0,
        stress_weight: float = 0.0,
        per_atom: bool = False,
        physical_limits: bool = False,
        missing: Literal["error", "mask"] = "error",
        denoising: DeNS | None = None,
        loss: Loss = "l1",
        extra_losses: Mapping[str, ExtraLoss] | None = None,
        extra_targets: Sequence[str] = (),
        extra_weight: float | Mapping[str, float] | None = None,
        pooling: str | Mapping[str, str] = "auto",
        extra_inputs: Sequence[str] = (),
        **training: Any,
    ) -> None:
        super().__init__(network, **training)
        if forces not in ("direct", "gradient", None):
            raise UserError(f"forces must be 'direct', 'gradient' or None, not {forces!r}.")
        if forces == "direct" and not network.has_force_head:
            raise UserError("direct forces need a network with force_head=True. Add that, or use forces='gradient'.")
        self.denoising = DeNS(**denoising) if isinstance(denoising, dict) else denoising  # as a checkpoint holds it
        self.forces = forces
        self.energy_weight = energy_weight
        self.force_weight = force_weight
        one_of("missing", missing, ("error", "mask"))
        if physical_limits and forces != "gradient":
            raise UserError("physical_limits are terms of the energy, so they need forces='gradient'.")
        self.stress_weight = stress_weight
        self.per_atom = per_atom
        self.missing = missing
        self.physical_limits = bool(physical_limits)
        self.limits = PhysicalLimits(network.cutoff) if physical_limits else None
        self.differentiates_twice = forces == "gradient"
        self.main_metric = "forces_mae" if forces else "energy_mae"
        self._check_loss()

        targets = field_names("extra_targets", extra_targets)
        inputs = field_names("extra_inputs", extra_inputs)
        if both := [name for name in targets if name in inputs]:
            raise UserError(f"'{both[0]}' is in both extra_targets and extra_inputs. Choose one.")
        self.loss_choices = LossChoices(loss, extra_losses, taken=[*TERMS, *targets])
        self._extra_weights = for_each_target("extra_weight", extra_weight, targets, None)
        poolings = for_each_target("pooling", pooling, targets, "auto")
        for name in targets:
            one_of("pooling", poolings[name], POOLINGS)
            if not isinstance(weight := self._extra_weights[name] or 0, Real) or not 0 <= float(weight) < math.inf:
                raise UserError(f"the extra_weight of '{name}' is {weight!r}. Give a number of at least 0.")
        dtype = next(network.parameters(), torch.zeros(())).dtype
        self.target_readouts = ExtraTargets({x: ExtraTarget(x, network, poolings[x]) for x in targets}).to(dtype)
        self.input_embeddings = ExtraInputs({name: ExtraInput(name, network) for name in inputs}).to(dtype)
        self.head_readouts: Heads | None = None  # until the training set names some

    @property
    def extra_targets(self) -> tuple[str, ...]:
        return self.target_readouts.names

    @property
    def extra_inputs(self) -> tuple[str, ...]:
        return self.input_embeddings.names

    @property
    def head_names(self) -> tuple[str, ...]:
        return () if self.head_readouts is None else self.head_readouts.names

    def _check_loss(self) -> None:
        if self.stress_weight and not (self.forces == "gradient" or self.network.has_stress_head):
            raise UserError("a stress_weight needs forces='gradient', or an EquiformerV3 with stress_head=True.")
        if self.denoising is not None and not (self.forces == "direct" and self.network.has_denoising_head):
            raise UserError("denoising needs forces='direct', and an EquiformerV2 or V3 with denoising_head=True.")

    @property
    def labels(self) -> tuple[str, ...]:
        labels = super().labels
        if self.forces:
            labels += ("forces",)
        if self.stress_weight:
            labels += ("stress",)
        return labels

    def forward(self, batch: AtomBatch) -> Prediction:
        graph = self._graph(batch.graph)
        if self.forces == "gradient":
            unit = self.normaliser.energy_scale * self.network.atom_share()
            with frozen_unless_training(self):
                outputs, energy, forces, by_strain = differentiate(self._outputs_and_energy, graph, unit)
            predicted = Prediction(energy, forces, by_strain * batch.per_volume.to(forces.dtype)[:, None, None])
        else:
            outputs = checked_outputs(self.network, graph)
            predicted = self._in_physical_units(outputs, graph)
        predicted.fields = {each.name: each(outputs, graph, self.network) for each in self.target_readouts}
        return predicted

    def _graph(self, graph: AtomGraph) -> AtomGraph:
        graph = super()._graph(graph)
        with full_precision(graph.vectors):
            embeddings = self.input_embeddings.embeddings(graph)
        if self.head_readouts is not None:
            embeddings += self.head_readouts.embeddings_of(graph)
        return replace(graph, conditioning=torch.stack(embeddings).sum(dim=0)) if embeddings else graph

    def _outputs_and_energy(self, graph: AtomGraph) -> tuple[AtomOutputs, Tensor]:
        outputs = checked_outputs(self.network, graph)
        return outputs, self._energy(outputs, graph)

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        if self.head_readouts is not None:
            outputs = outputs._replace(energy=self.head_readouts.energy(outputs, graph, self.network))
        energy = super()._energy(outputs, graph)
        return energy if self.limits is None else energy + graph.sum_per_structure(self.limits(graph))

    def _atom_energies(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        """Return each atom's part of `_energy`, [atoms], without the normaliser's shift, which is per structure."""
        assert outputs.energies is not None
        raw = outputs.energies.double()
        if self.head_readouts and (added := self.head_readouts.read_out(outputs, graph, self.network)) is not None:
            raw = raw + added * self.network.atom_share()
        energies = raw * self.normaliser.energy_scale + of_atoms(self.normaliser.references, graph)
        return energies if self.limits is None else energies + self.limits(graph)

    def preprocess(self, sample: Any) -> Structure:
        sample = as_sample(sample, labelled=True)
        structure = to_structure(sample, self.network, self._labels_to_read, self.denoising if self.training else None)
        return self.target_readouts.with_labels(self._with_inputs(structure))

    def _with_inputs(self, structure: Structure) -> Structure:
        sample = structure.sample
        head = None if self.head_readouts is None else self.head_readouts.index_of(head_of(sample), origin_of(sample))
        return structure._replace(inputs=self.input_embeddings.read(sample, warn=not self.training), head=head)

    def _counts(self, batch: AtomBatch) -> dict[str, Tensor]:
        labelled = {"energy": batch.has_energy, "stress": batch.has_stress}
        labelled |= dict.fromkeys(("forces", "denoising"), batch.has_forces)
        return {name: mask.sum() for name, mask in labelled.items()} | self.target_readouts.counts(batch)

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        loss = self.loss_choices.error_function
        assert batch.energy is not None
        sizes = batch.graph.sizes() if self.per_atom else None
        rows = errors(loss, predicted.energy, batch.energy, batch.has_energy, sizes)
        losses = {"energy": self.energy_weight * batch.weighted_sum(rows, "energy")}
        noised = batch.graph.noised
        if predicted.forces is not None and batch.forces is not None:
            scored = batch.has_forces if noised is None else batch.has_forces & ~noised.atoms
            rows = errors(loss, predicted.forces, batch.forces, scored)
            losses["forces"] = self.force_weight * batch.weighted_sum(rows, "forces")
        if batch.stress is not None:
            assert predicted.stress is not None
            rows = errors(loss, predicted.stress, batch.stress, batch.has_stress)
            losses["stress"] = self.stress_weight * batch.weighted_sum(rows, "stress")
        losses = {name: total / self.normaliser.energy_scale for name, total in losses.items()}
        if noised is not None and self.denoising is not None:
            assert predicted.forces is not None and batch.noise is not None
            predicted_noise = predicted.forces / self.normaliser.vector_scale  # on the noised atoms
            rows = (predicted_noise - batch.noise).norm(dim=1)
            losses["denoising"] = self.denoising.weight * batch.weighted_sum(rows * noised.atoms, "forces")
        for name, total in self.target_readouts.losses(loss, predicted, batch).items():
            weight = self._extra_weights[name]
            losses[name] = (self.force_weight / 10 if weight is None else weight) * total
        return losses | self.loss_choices.extra_terms(predicted, batch)

    def _has_own_loss(self) -> bool:
        return super()._has_own_loss() or bool(self.loss_choices.extra)

    def _has_own_modules(self) -> bool:
        """Whether a class or a method in the model is the user's."""
        packages = {type(module).__module__.partition(".")[0] for module in self.modules()}
        is_patched = any(callable(getattr(type(each), name, None)) for each in self.modules() for name in vars(each))
        return bool(packages - {"nnet", "torch"}) or is_patched

    def _is_traceable(self) -> bool:
        return self.network._is_traceable and not (self._has_own_modules() or self._training_functions())

    def _flatten(self, batch: AtomBatch) -> FlatBatch:
        return flatten(self, batch)

    def _baseline(self, batch: AtomBatch) -> Prediction:
        forces, stress = (None if label is None else 0 * label for label in (batch.forces, batch.stress))
        fields = {each.name: each.baseline(batch.graph) for each in self.target_readouts}
        return Prediction(self.normaliser.baseline(batch.graph), forces, stress, fields)

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        metrics = potential_metrics(predicted, batch, self.per_atom)
        if self.missing == "mask":  # a label that is absent would count as met
            metrics.pop("efwt", None)
        if len(self.head_names) > 1:
            metrics |= metrics_by_head(predicted, batch, self.head_names)
        return metrics | self.target_readouts.metrics(predicted, batch)

    def _display(self) -> Display:
        return per_atom_display(self.units, self.head_names) if self.per_atom else super()._display()

    def prepare(self, dataset: Dataset) -> None:
        self._check_loss()  # a config may have changed that of a loaded model
        super().prepare(dataset)
        share_references(self.normaliser.references, self.head_names)

    @property
    def _input_layouts(self) -> dict[str, Layout]:
        return {each.name: each.layout or Layout(per_atom=False, shape=()) for each in self.input_embeddings}

    @property
    def _target_layouts(self) -> dict[str, Layout]:
        return {each.name: each.known_layout() for each in self.target_readouts}

    def _read_fields(self, sample: Any) -> dict[str, np.ndarray]:
        return self.input_embeddings.read(sample) | self.target_readouts.labels(sample)

    def _take_fields(self, dataset: Dataset, statistics: DatasetStatistics) -> Sequence[int]:
        heads, new_heads = heads_for(statistics, self.head_readouts, self.network)
        self._set_heads(heads)
        self.target_readouts.take_statistics(statistics, dataset)
        self.input_embeddings.take_statistics(statistics)
        if self.extra_inputs and self.limits is not None:
            for part in self._by_head(statistics):
                warn_of_several_states(part)
        if self.extra_inputs and self.network.embedding_size is None:
            batch = make_batch([self._with_inputs(to_structure(first_sample(dataset), self.network))])
            with evaluating(self):
                refuse_unread_inputs(self.network, self._graph(to_device(batch.graph, device_of(self))))
        return new_heads

    def take_shapes(self, weights: Mapping[str, Any]) -> None:
        names = names_from(weights.get("head_readouts._extra_state"))
        if names != self.head_names:
            self._set_heads(Heads(names, self.network) if names else None)

    def _set_heads(self, heads: Heads | None) -> None:
        self.head_readouts = heads
        self.normaliser.references = with_rows(self.normaliser.references, len(self.head_names))
        if self.limits is not None:
            self.limits.lone_offsets = with_rows(self.limits.lone_offsets, len(self.head_names))
        self.units = {**self.units, **units_by_head(self.head_names)}

    def _by_head(self, statistics: DatasetStatistics) -> list[DatasetStatistics]:
        return [statistics] if self.head_readouts is None else self.head_readouts.split(statistics)

    def _effects_of_kept_defaults(self, dataset: Dataset) -> list[str]:
        effects = super()._effects_of_kept_defaults(dataset)
        if not self._reads_heads and len(names := heads_in(dataset, MAX_CHECKED)) > 1:
            effects.append(f"the heads of {describe(dataset)}, {' and '.join(names)}, are pooled into one")
        return effects

    def _take_statistics(self, statistics: DatasetStatistics) -> str:
        force_scale = robust_rms(statistics.force_sizes)
        # If the references fit the energies exactly, the work of a typical force over 1 Å still gives a scale.
        # A network that averages over atoms feels each one that much less.
        least = force_scale * (1 if self.network.extensive else statistics.mean_atoms)
        energy_scale = least
        for part in self._by_head(statistics):
            energy_scale = fit_energies(self.normaliser, part, per_element=True, least_scale=energy_scale)
            take_isolated_atoms(self.normaliser, self.limits, part)
        if self.network._scaled_per_atom:  # or else large cells would magnify each step's noise
            energy_scale = max(energy_scale / statistics.mean_atoms, least)
            self.normaliser.energy_scale.fill_(energy_scale)
        self.normaliser.vector_scale.fill_(force_scale or 1.0)
        self.normaliser.stress_scale.fill_(robust_rms(statistics.stress_sizes) or 1.0)
        scales = f"energy scale {energy_scale:.3g} eV"
        return f"{scales}, force scale {force_scale:.3g} eV/Å" if self.forces else scales

    def _refit(self, dataset: Dataset, statistics: DatasetStatistics, elements: Sequence[int]) -> None:
        references = of_head(self.normaliser.references, statistics.head)
        offsets = 0 * references if self.limits is None else of_head(self.limits.lone_offsets, statistics.head)
        isolated = statistics.isolated_energies
        for number in elements:
            if np.isfinite(isolated[number]):  # what compositions leave open follows the isolated atom
                references[number] = isolated[number] - offsets[number]
        super()._refit(dataset, statistics, elements)
        take_isolated_atoms(self.normaliser, self.limits, statistics, elements)

    def _training_statistics(self, dataset: Dataset, max_samples: int) -> DatasetStatistics:
        statistics = super()._training_statistics(dataset, max_samples)
        if self.forces and self.missing == "mask":
            log.info("%d of %d structures have forces to learn.", len(statistics.force_sizes), len(statistics.energies))
        if self.stress_weight and statistics.has_crystals:
            log.info(
                "%d of %d structures have a stress to learn.", len(statistics.stress_sizes), len(statistics.energies)
            )
        return statistics

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        outputs = super()._outputs(predicted, structures)
        if self.forces and predicted.forces is not None:
            outputs["forces"] = per_structure(predicted.forces, structures)
        if predicted.stress is not None:
            pairs = zip(predicted.stress.numpy(force=True), structures, strict=True)
            outputs["stress"] = [voigt(stress) if each.per_volume else None for stress, each in pairs]
        for name, layout in self._target_layouts.items():
            values = predicted.fields[name]
            outputs[name] = per_structure(values, structures) if layout.per_atom else list(values.numpy(force=True))
        return outputs

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arguments: dict[str, Any] = {"forces": self.forces, "physical_limits": self.physical_limits}
        arguments |= {"extra_targets": list(self.extra_targets), "extra_inputs": list(self.extra_inputs)}
        loss = self.loss_choices.error_function
        settings = {
            "energy_weight": float(self.energy_weight),
            "force_weight": float(self.force_weight),
            "stress_weight": float(self.stress_weight),
            "per_atom": bool(self.per_atom),
            "missing": self.missing,
            "denoising": self.denoising and asdict(self.denoising),
            "loss": loss if isinstance(loss, str) else "l1",
            "extra_weight": {name: float(x) for name, x in self._extra_weights.items() if x is not None},
        }
        return arguments, settings

    def _training_functions(self) -> list[str]:
        given = {"loss": callable(self.loss_choices.error_function), "extra_losses": self.loss_choices.extra}
        return [name for name, is_given in given.items() if is_given]


def require_force_field(model: Model, purpose: str) -> ForceField:
    if not (isinstance(model, ForceField) and model.forces):
        raise UserError(
            f"{purpose} needs forces, and this {type(model).__name__} predicts none. "
            "Use a ForceField with direct or gradient forces, such as that of configs/custom/potential.py."
        )
    return model
