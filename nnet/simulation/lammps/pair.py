"""The object that `pair_style mliap unified` calls at each step."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.geometry.neighbours import SAME_POINT, Neighbours, nearest_first
from nnet.simulation.engine.potential import Potential
from nnet.simulation.lammps.halo import Halo


@contextmanager
def stopping_on_errors(lmp: Any) -> Iterator[None]:
    """End every rank. LAMMPS would take an exception for one that all ranks share, and wait for the others."""
    try:
        yield
    except Exception as error:
        message = f"ERROR: nnet: {error}" if isinstance(error, UserError) else traceback.format_exc()
        lmp.flush_buffers()
        print(message, file=sys.stderr, flush=True)
        if (communicator := lmp.get_mpi_comm()) is not None and communicator.size > 1:
            communicator.Abort(1)
        os._exit(1)


class _Pairs(NamedTuple):
    """A rank's owned atoms, and the pairs that lead to them."""

    ids: np.ndarray
    numbers: np.ndarray
    target: np.ndarray  # a place among the owned atoms
    source_ids: np.ndarray
    vectors: np.ndarray


def _places(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    order = np.argsort(ids)
    return order[np.searchsorted(ids, wanted, sorter=order)]


class Pair:
    ndescriptors = 1
    nparams = 1

    def __init__(self, lmp: Any, potential: Potential, numbers: Sequence[int], told: Mapping[str, Any]) -> None:
        """`numbers` are the elements of the atom types, and `told` is the head and the extra inputs."""
        self._lmp = lmp
        self._potential = potential
        self._numbers = np.unique(numbers)
        self._communicator = lmp.get_mpi_comm() if lmp.extract_setting("world_size") > 1 else None
        self.element_types = [chemical_symbols[number] for number in self._numbers]
        model = potential.model
        self.rcutfac = model.network.cutoff / 2
        self._shift = float(model.normaliser.energy_shift)
        inputs = model.input_embeddings.read(SimpleNamespace(origin="the script", pos=[0], **told), warn=True)
        self._fields = {name: torch.from_numpy(value) for name, value in inputs.items()}
        self._head = torch.tensor([model.head_names.index(told["head"])]) if len(model.head_names) > 1 else None

    def compute_descriptors(self, data: Any) -> None:
        """LAMMPS calls this and the next. The model needs neither."""

    def compute_gradients(self, data: Any) -> None:
        pass

    def compute_forces(self, data: Any) -> None:
        with stopping_on_errors(self._lmp), torch.no_grad():
            self._check_script()
            # LAMMPS makes no array of length 0.
            empty = np.zeros(0, dtype=np.int64)
            ids = self._lmp.numpy.extract_atom("id", nelem=data.ntotal).astype(np.int64) if data.ntotal else empty
            if not ids.all():
                raise UserError("the atoms have no IDs, by which nnet finds images. Remove 'atom_modify id no'.")
            numbers = self._numbers[data.elems] if data.ntotal else empty
            target, source = (data.pair_i, data.pair_j) if data.npairs else (empty, empty)
            vectors = data.rij if data.npairs else np.zeros((0, 3))
            owned = data.nlocal
            target = target.astype(np.int64)
            squares = np.einsum("ij,ij->i", vectors, vectors)
            if squares.min(initial=np.inf) <= SAME_POINT**2:
                first, second = ids[target[squares.argmin()]], ids[source[squares.argmin()]]
                raise UserError(f"the atoms {first} and {second} are at one point. Correct the structure.")
            if self._potential.is_staged:
                energies, gradient = self._divided(owned, ids, numbers, target, source, vectors)
            else:
                energies, gradient = self._pooled(_Pairs(ids[:owned], numbers[:owned], target, ids[source], vectors))
            energies = energies + self._shift / max(self._lmp.extract_global("natoms"), 1)
            data.energy = energies.sum()
            if owned:
                data.eatoms = energies[data.iatoms[:owned]]
            if data.npairs:
                data.update_pair_forces(np.ascontiguousarray(gradient))

    def _check_script(self) -> None:
        if self._lmp.extract_global("nbonds") and any(each != 1 for each in self._lmp.extract_global("special_lj")[1:]):
            raise UserError("LAMMPS hides bonded neighbours from the potential. Add 'special_bonds lj/coul 1 1 1'.")

    def _graph(self, numbers: np.ndarray, edges: Neighbours) -> AtomGraph:
        graph = AtomGraph.join([numbers], [np.zeros_like(numbers)], [edges])
        return replace(graph, fields=self._fields, head=self._head)

    def _divided(
        self,
        owned: int,
        ids: np.ndarray,
        numbers: np.ndarray,
        target: np.ndarray,
        source: np.ndarray,
        vectors: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the owned atoms. `source` is places in `ids` and `numbers`, which have LAMMPS's ghosts too."""
        used = np.flatnonzero(np.bincount(source, minlength=len(ids)))
        halo = None
        sources = ids[:owned]
        if self._communicator is not None:
            halo = Halo(self._communicator, sources, np.setdiff1d(ids[used], sources))
            sources = np.concatenate([sources, halo.ids])
        place = np.zeros(len(ids), dtype=np.int64)
        place[used] = _places(sources, ids[used])
        source_numbers = np.concatenate([numbers[:owned], np.zeros(len(sources) - owned, dtype=np.int64)])
        source_numbers[place[used]] = numbers[used]
        order = np.argsort(target, kind="stable") if (np.diff(target) < 0).any() else slice(None)
        edges = Neighbours(place[source][order], target[order], vectors[order], column=source[:0])
        terms = self._potential.terms(self._graph(source_numbers, edges), lambda: self._positions(owned), halo)
        gradient = np.empty_like(vectors)
        gradient[order] = terms.gradient
        return terms.energies, gradient

    def _positions(self, owned: int) -> np.ndarray:
        return np.array(self._lmp.numpy.extract_atom("x", nelem=owned, dim=3))

    def _pooled(self, pairs: _Pairs) -> tuple[np.ndarray, np.ndarray]:
        """Compute every atom from all ranks' pairs, and keep this rank's share."""
        parts = [pairs] if self._communicator is None else self._communicator.allgather(pairs)
        rank = 0 if self._communicator is None else self._communicator.rank
        first_atoms = np.cumsum([0, *(len(part.ids) for part in parts)])
        first_pairs = np.cumsum([0, *(len(part.target) for part in parts)])
        shifted = [part._replace(target=part.target + first) for part, first in zip(parts, first_atoms, strict=False)]
        whole = _Pairs(*map(np.concatenate, zip(*shifted, strict=True)))
        if not len(whole.ids):
            return np.zeros(0), np.zeros((0, 3))
        network = self._potential.model.network
        listed = (
            whole.target,
            _places(whole.ids, whole.source_ids),
            whole.vectors,
            np.linalg.norm(whole.vectors, axis=1),
        )
        edges, kept = nearest_first(*listed, len(whole.ids), network.cutoff, network.max_neighbors)
        terms = self._potential.plain_terms(self._graph(whole.numbers, edges))
        gradient = np.zeros_like(whole.vectors)
        gradient[kept] = terms.gradient
        return terms.energies[slice(*first_atoms[rank : rank + 2])], gradient[slice(*first_pairs[rank : rank + 2])]
