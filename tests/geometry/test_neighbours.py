import resource
from pathlib import Path
from unittest.mock import Mock

import ase
import ase.build
import numpy as np
import pytest
from ase.neighborlist import neighbor_list

from nnet import UserError
from nnet.geometry.neighbours import check_geometry, find_neighbours


def neighbours(atoms, cutoff=5.0, limit=None):
    return find_neighbours(atoms.positions, atoms.cell.array, atoms.pbc, cutoff, limit)


def as_set(source, target, vectors):
    return sorted(zip(source.tolist(), target.tolist(), np.round(vectors, 6).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_random_skewed_cells_with_any_periodicity_give_ases_edges(seed):
    random = np.random.default_rng(seed)
    cell = np.diag(random.uniform(2, 6, 3)) + np.triu(random.normal(scale=2, size=(3, 3)), 1)
    count = random.integers(1, 6)
    atoms = ase.Atoms([1] * count, random.normal(scale=6, size=(count, 3)), cell=cell, pbc=random.random(3) < 0.6)
    target, source, vectors = neighbor_list("ijD", atoms, 5.0)
    found = neighbours(atoms)
    assert as_set(found.source, found.target, found.vectors) == as_set(source, target, vectors)
    assert found.column.tolist() == [sum(found.target[:edge] == atom) for edge, atom in enumerate(found.target)]


@pytest.mark.parametrize("name", ["CH3CH2OH", "C6H6", "trans-butane"])
@pytest.mark.parametrize("spread", [0.0, 0.1])
def test_a_small_molecule_gets_the_searched_list_bit_for_bit(name, spread, monkeypatch):
    atoms = ase.build.molecule(name)
    atoms.rattle(spread)
    listed = neighbours(atoms, cutoff=3.0)
    monkeypatch.setattr("nnet.geometry.neighbours.MAX_DENSE", 0)
    assert all(map(np.array_equal, listed, neighbours(atoms, cutoff=3.0)))


@pytest.mark.parametrize(("limit", "kept"), [(5, 12), (12, 12), (13, 18), (500, 42)])
def test_a_limit_keeps_whole_shells_of_a_crystal(limit, kept):
    assert len(neighbours(ase.build.bulk("Cu", a=3.6), limit=limit).source) == kept


def test_a_limit_keeps_the_nearest():
    atoms = ase.Atoms("H4", [(0, 0, z) for z in (0, 1, 2.5, 4.5)])
    assert neighbours(atoms, limit=1).source.tolist() == [1, 0, 1, 2]


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (ase.Atoms("H3", [(0, 0, 0), (1, 0, 0), (1, 0, 0)]), "atoms 1 and 2 are at one point"),
        (ase.Atoms("H", cell=[3, 3, 0], pbc=True), "thick along a periodic axis"),
        (ase.Atoms("H", cell=[3e-10] * 3, pbc=True), "Give the cell in Å"),
        (ase.Atoms("H", [(np.nan, 0, 0)]), "not finite"),
    ],
)
def test_impossible_geometry_is_refused(atoms, message):
    with pytest.raises(UserError, match=message):
        neighbours(atoms)


CROWDED = {
    "a huge cutoff": (ase.build.bulk("Cu", cubic=True), 500.0),
    "atoms at one point": (ase.Atoms([1] * 12_000), 5.0),
    "atoms at one point in a large cell": (ase.Atoms([1] * 12_000, cell=[90] * 3, pbc=True), 5.0),
    "a tiny cell": (ase.Atoms("H7", np.linspace(0, 0.09, 21).reshape(7, 3), cell=[0.11] * 3, pbc=True), 5.0),
    "a tiny sheet": (ase.Atoms("H7", np.linspace(0, 0.09, 21).reshape(7, 3), cell=[0.11] * 3, pbc=[1, 1, 0]), 5.0),
}


@pytest.mark.parametrize("name", CROWDED)
def test_too_many_neighbours_are_refused_before_the_search(name, monkeypatch):
    monkeypatch.delattr("vesin.NeighborList")
    with pytest.raises(UserError, match=r"each atom has about [\d,]+ neighbours within .* the limit is 10,000"):
        neighbours(*CROWDED[name])


@pytest.mark.parametrize("pbc", [(1, 1, 1), (1, 1, 0), (1, 0, 0), (0, 0, 0)])
def test_the_limit_holds_to_within_a_fifth_for_any_periodicity(pbc, monkeypatch):
    atoms = ase.build.bulk("Cu").repeat(3)
    atoms.pbc = pbc
    mean = len(neighbours(atoms, 9.0).source) / len(atoms)
    monkeypatch.setattr("nnet.geometry.neighbours.MAX_NEIGHBOURS", 1.2 * mean)
    neighbours(atoms, 9.0)
    monkeypatch.setattr("nnet.geometry.neighbours.MAX_NEIGHBOURS", 0.8 * mean)
    with pytest.raises(UserError, match="each atom has about"):
        neighbours(atoms, 9.0)


@pytest.mark.parametrize("repeats", [1, 24])
def test_diamond_with_a_long_cutoff_is_within_the_limit_at_any_size(repeats, monkeypatch):
    monkeypatch.setattr("nnet.geometry.neighbours.BYTES_PER_EDGE", 0)  # whatever this machine's memory
    atoms = ase.build.bulk("C", cubic=True).repeat(repeats)
    check_geometry(atoms.positions, atoms.cell.array, atoms.pbc, 12.0)
    with pytest.raises(UserError, match="each atom has about"):
        check_geometry(atoms.positions, atoms.cell.array, atoms.pbc, 30.0)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("could not allocate memory for growing neighbor list")])
def test_a_list_that_memory_cannot_hold_is_explained(error, monkeypatch):
    monkeypatch.setattr("vesin.NeighborList.compute", Mock(side_effect=error))
    with pytest.raises(UserError, match="the neighbours of 1 atoms within 5 Å do not fit in memory"):
        neighbours(ase.build.bulk("Cu"))


def test_a_crowd_at_one_point_under_the_limit_is_refused_before_the_search(monkeypatch):
    monkeypatch.delattr("vesin.NeighborList")
    with pytest.raises(UserError, match=r"atoms \d+ and \d+ are at one point"):
        neighbours(ase.Atoms([1] * 9000))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_a_list_too_long_for_a_cap_on_memory_is_refused_before_the_search(monkeypatch):
    monkeypatch.delattr("vesin.NeighborList")
    atoms = ase.build.bulk("C", cubic=True).repeat(16)
    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31, before[1]))
    try:
        with pytest.raises(UserError, match="32,768 atoms within 12 Å do not fit in memory"):
            neighbours(atoms, 12.0)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
