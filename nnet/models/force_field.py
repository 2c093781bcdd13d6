"""Energies and forces of structures."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple

import ase
import numpy as np
import torch
from torch import Tensor, nn

from nnet.blueprint import Blueprint
from nnet.datasets.frame import Frame, voigt
from nnet.datasets.sample import to_sample
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.models import s2ef_metrics
from nnet.models.atom_batch import (
    AtomBatch,
    Structure,
    make_batch,
    origin_of,
    periodicity,
    symbols,
    tags_of,
    to_structure,
)
from nnet.models.denoising import DeNS
from nnet.models.model import Model
from nnet.models.normaliser import Normaliser
from nnet.models.statistics import MOST_STRUCTURES, Survey, robust_rms
from nnet.networks.atomistic import AtomisticNetwork
from nnet.networks.precision import full_precision
from nnet.training.batches import to_device
from nnet.training.evaluation import BASELINE
from nnet.training.sources import DEFAULT_BATCH_SIZE, describe
from nnet.training.task import Collate, Dataset, Ratio, device_of

log = logging.getLogger(__name__)

MOST_CHECKED = 20_000  # structures, of a set that gives no statistics
SUSPICIOUS_OFFSET = 2.0  # eV per atom: total and adsorption energies differ by about 5


class Prediction(NamedTuple):
    energy: Tensor  # [structures], float64, in eV
    vectors: Tensor | None  # [atoms, 3]: forces in eV/Å, or displacements in Å from a model without forces
    edge_gradient: Tensor | None = None  # [edges, 3]: of the energy, in eV/Å
    stress: Tensor | None = None  # [structures, 3, 3], in eV/Å³, from a stress head


class ForceField(Model):
    """Predicts energy and forces: "direct" from the network's force head, "gradient" of the energy, or None.

    The loss is `energy_weight` times the mean absolute energy error, plus `force_weight` times the mean length of the
    free atoms' force error, both in units of the spread of the training energies. Further arguments are `Model`'s.
    """

    NAME = "force_field"
    cost_unit = "edges"
    units = s2ef_metrics.UNITS
    baseline = "zero forces, and a fitted energy per element"

    def __init__(
        self,
        network: AtomisticNetwork,
        *,
        forces: Literal["direct", "gradient"] | None = "gradient",
        energy_weight: float = 1.0,
        force_weight: float = 50.0,
        denoising: DeNS | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        if not isinstance(network, AtomisticNetwork):
            raise UserError(f"the network is a {type(network).__name__}. Subclass nnet.networks.AtomisticNetwork.")
        if forces not in ("direct", "gradient", None):
            raise UserError(f"forces must be 'direct', 'gradient' or None, not {forces!r}.")
        if forces == "direct" and not network.has_force_head:
            raise UserError("direct forces need a network with force_head=True. Add that, or use forces='gradient'.")
        if denoising is not None and not (forces == "direct" and network.has_denoising_head):
            raise UserError("denoising needs forces='direct', and an EquiformerV2 or V3 with denoising_head=True.")
        self.denoising = DeNS(**denoising) if isinstance(denoising, dict) else denoising  # as a checkpoint holds it
        self.network, self.normaliser = network, Normaliser()
        self.forces, self.energy_weight, self.force_weight = forces, energy_weight, force_weight
        self.labels = ("energy", "forces") if forces else ("energy",)
        self.main_metric = "forces_mae" if forces else "energy_mae"

    def forward(self, batch: AtomBatch) -> Prediction:
        vectors = batch.graph.vectors.to(next(self.parameters()).dtype)
        if self.forces == "gradient":
            return self._with_gradient_forces(replace(batch.graph, vectors=vectors.detach().requires_grad_()))
        outputs = self.network(replace(batch.graph, vectors=vectors))
        energy = outputs.energy.double() * self.normaliser.energy_scale + self.normaliser.baseline(batch.graph)
        if outputs.vectors is None:
            return Prediction(energy, None)
        stress = None if outputs.stress is None else outputs.stress * self.normaliser.stress_scale
        return Prediction(energy, outputs.vectors.to(vectors.dtype) * self.normaliser.vector_scale, stress=stress)

    def _with_gradient_forces(self, graph: AtomGraph) -> Prediction:
        will_train = torch.is_grad_enabled()
        with torch.enable_grad():
            energy = self.network(graph).energy.double() * self.normaliser.energy_scale
            with full_precision(energy):  # each operation keeps its forward type
                (gradient,) = torch.autograd.grad(energy.sum(), graph.vectors, create_graph=will_train)
        # An edge's vector is its source's position minus its target's.
        forces = (
            gradient.new_zeros(graph.atoms, 3)
            .index_add(0, graph.target, gradient)
            .index_add(0, graph.source, -gradient)
        )
        return Prediction(energy + self.normaliser.baseline(graph), forces, gradient)

    def preprocess(self, sample: Any) -> Structure:
        return to_structure(sample, self.network, self.labels, self.denoising if self.training else None)

    def cost(self, sample: Structure) -> int:
        return len(sample.neighbours.source)

    def collate(self, samples: list[Structure], collate_fn: Collate | None) -> AtomBatch:
        if collate_fn is not None:  # it may move atoms, so the edges are found again
            collated = collate_fn([structure.sample for structure in samples])
            samples = list(
                map(self.preprocess, collated.to_data_list() if hasattr(collated, "to_data_list") else collated)
            )
        return make_batch(samples)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        return dict.fromkeys(("forces", "denoising"), int(batch.free.sum()))

    def losses(self, batch: AtomBatch) -> dict[str, Tensor]:
        if self.training:  # a rare element may have escaped the survey of a large training set
            self.normaliser.seen.index_fill_(0, batch.graph.atomic_numbers, True)
        return self._losses(self(batch), batch)

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        assert batch.energy is not None
        losses = {"energy": self.energy_weight * (predicted.energy - batch.energy).abs().sum()}
        noised = batch.graph.noised
        if predicted.vectors is not None and batch.forces is not None:
            scored = batch.free if noised is None else batch.free & ~noised.atoms
            losses["forces"] = self.force_weight * ((predicted.vectors - batch.forces).norm(dim=1) * scored).sum()
        losses = {name: loss / self.normaliser.energy_scale for name, loss in losses.items()}
        if noised is not None and self.denoising is not None:
            assert predicted.vectors is not None and batch.noise is not None
            errors = (predicted.vectors / self.normaliser.vector_scale - batch.noise).norm(dim=1)
            losses["denoising"] = self.denoising.weight * (errors * noised.atoms).sum()
        return losses

    def metrics(self, batch: AtomBatch) -> dict[str, Ratio]:
        self._refuse_unseen_in(batch)
        predicted = self(batch)
        trivial = Prediction(self.normaliser.baseline(batch.graph), None if batch.forces is None else 0 * batch.forces)
        counts = {"energy": batch.graph.structures} | self.counts(batch)
        return {
            **_s2ef_metrics(predicted, batch),
            **{BASELINE + name: ratio for name, ratio in _s2ef_metrics(trivial, batch).items()},
            **{f"loss_{name}": (loss, counts[name]) for name, loss in self._losses(predicted, batch).items()},
        }

    def prepare(self, dataset: Dataset) -> None:
        if self.normaliser.seen.any():  # loaded weights only make sense with their own normalisers
            Survey.of(dataset, self.network, self.labels, MOST_CHECKED)  # refuses bad frames
            return
        survey = Survey.of(dataset, self.network, self.labels, MOST_STRUCTURES)
        references, rank = survey.fit_references()
        force_scale = robust_rms(survey.force_sizes)
        # If the references fit the energies exactly, the work of a typical force over 1 Å still gives a scale.
        energy_scale = max(robust_rms(survey.energies - survey.compositions @ references), force_scale, 1e-3)
        self.normaliser.references.copy_(torch.from_numpy(references))
        self.normaliser.energy_scale.fill_(energy_scale)
        self.normaliser.vector_scale.fill_(force_scale or 1.0)
        self.normaliser.seen[list(survey.first_with)] = True
        self.normaliser.tagged.fill_(survey.tagged)
        self.network.calibrate(survey.mean_degree, survey.mean_atoms)
        log.info(
            "Statistics of %s structures: %d elements, %.1f atoms, %.1f edges per atom, energy scale %.3g eV%s.",
            *(f"{len(survey.energies):,}", len(survey.first_with), survey.mean_atoms, survey.mean_degree, energy_scale),
            f", force scale {force_scale:.3g} eV/Å" if self.forces else "",
        )
        if rank < len(survey.first_with):
            log.info("These compositions do not fix an energy per element, so energies will not transfer to others.")

    def check(self, dataset: Dataset) -> None:
        survey = Survey.of(dataset, self.network, self.labels, MOST_CHECKED)
        self._refuse_unseen(survey.first_with)
        self._warn_if_untagged(describe(dataset), survey.tagged)
        trivial = survey.compositions @ self.normaliser.references.numpy(force=True) + float(
            self.normaliser.energy_shift
        )
        offset = float(np.median((survey.energies - trivial) / survey.compositions.sum(axis=1)))
        if self.normaliser.seen.any() and abs(offset) > SUSPICIOUS_OFFSET:
            log.warning(
                "the energies of %s lie %+.1f eV per atom from those of training. "
                "Check that both are total energies, or both adsorption energies, in eV.",
                describe(dataset),
                offset,
            )

    def _warn_if_untagged(self, subject: str, tagged: bool) -> None:
        if self.normaliser.tagged and not tagged:
            log.warning(
                "%s: no tags, so every atom counts as sub-surface. This model was trained with OC20's tags: "
                "set 1 on the surface and 2 on the adsorbate.",
                subject,
            )

    def _refuse_unseen_in(self, batch: AtomBatch) -> None:
        unseen = ~self.normaliser.seen[batch.graph.atomic_numbers]
        numbers, structures = batch.graph.atomic_numbers[unseen].tolist(), batch.graph.structure[unseen].tolist()
        self._refuse_unseen({n: batch.origins[s] for n, s in zip(numbers[::-1], structures[::-1], strict=True)})

    def _refuse_unseen(self, first_with: Mapping[int, str]) -> None:
        seen = self.normaliser.seen.nonzero().flatten().tolist()
        unseen = sorted(first_with.keys() - set(seen))
        if seen and unseen:
            raise UserError(
                f"{first_with[unseen[0]]}: the element {symbols(unseen[:1])} was not seen in training, "
                f"which had {symbols(seen)}. Remove the structures with {symbols(unseen)}, or train on some."
            )

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Return `energy` and `forces` per `ase.Atoms` or sample, and a crystal's `stress` if the model has one."""
        structures = [inputs] if isinstance(inputs, ase.Atoms) else inputs
        samples = [_as_sample(each, f"input {number}") for number, each in enumerate(structures)]
        untagged = [sample for sample in samples if not tags_of(sample, self.network).any()]
        if untagged:
            self._warn_if_untagged(origin_of(untagged[0]), tagged=False)
        return super().predict(samples, batch_size)

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        batch = to_device(make_batch([to_structure(each, self.network, labels=()) for each in inputs]), device_of(self))
        self._refuse_unseen_in(batch)
        graph, predicted = batch.graph, self(batch)
        rows: list[dict[str, Any]] = [{"energy": energy} for energy in predicted.energy.numpy(force=True)]
        if predicted.vectors is not None:
            sizes = [len(sample.pos) for sample in inputs]
            for row, vectors in zip(rows, predicted.vectors.cpu().split(sizes), strict=True):
                row["forces" if self.forces else "displacement"] = vectors.numpy(force=True)
        if predicted.edge_gradient is not None:
            # A strain moves each edge's vector v by strain @ v.
            per_edge = graph.vectors[:, :, None] * predicted.edge_gradient[:, None, :]
            totals = per_edge.new_zeros(graph.structures, 3, 3).index_add(0, graph.structure[graph.target], per_edge)
            for row, sample, total in zip(rows, inputs, totals.numpy(force=True), strict=True):
                cell, pbc = periodicity(sample)
                if pbc.all():
                    row["stress"] = voigt((total + total.T) / (2 * abs(np.linalg.det(cell))))
        if predicted.stress is not None:
            for row, sample, stress in zip(rows, inputs, predicted.stress.numpy(force=True), strict=True):
                if periodicity(sample)[1].all():
                    row["stress"] = voigt(stress)
        return rows

    def hot_blocks(self) -> Sequence[nn.Module]:
        return self.network.hot_blocks()

    def why_not_compilable(self) -> str | None:
        return (
            "gradient forces need a second derivative, which compiled code lacks" if self.forces == "gradient" else None
        )

    def blueprint(self) -> Blueprint:
        built_in = type(self) is ForceField
        return Blueprint(
            name=self.NAME if built_in else type(self).__name__,
            built_in=built_in,
            arguments={"forces": self.forces},
            settings={
                "energy_weight": float(self.energy_weight),
                "force_weight": float(self.force_weight),
                "denoising": self.denoising and asdict(self.denoising),
            },
            parts={"network": self.network.blueprint()},
        )


def _s2ef_metrics(predicted: Prediction, batch: AtomBatch) -> dict[str, Ratio]:
    assert batch.energy is not None
    metrics = s2ef_metrics.energy_metrics(predicted.energy, batch.energy)
    if predicted.vectors is not None and batch.forces is not None:
        forces = predicted.vectors[batch.free].double(), batch.forces[batch.free]
        metrics |= s2ef_metrics.force_metrics(
            *forces, batch.graph.structure[batch.free], predicted.energy - batch.energy
        )
    return metrics


def _as_sample(structure: Any, origin: str) -> Any:
    if not isinstance(structure, ase.Atoms):
        if not hasattr(structure, "pos"):
            raise UserError(f"{origin} is a {type(structure).__name__}. Give a list of ase.Atoms.")
        return structure
    if not len(structure):
        raise UserError(f"{origin} has no atoms. Remove it.")
    frame = Frame(
        structure.numbers, structure.positions, structure.cell.array, structure.pbc, tags=structure.get_tags()
    )
    return to_sample(frame, origin, np.float64)
