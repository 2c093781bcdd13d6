"""The checks that nnet's own force fields pass, for those of its users."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ase
import numpy as np
import torch
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress
from scipy.spatial.transform import Rotation

from nnet.errors import UserError, first_line, one_of
from nnet.models.atoms.base import AtomModel
from nnet.models.atoms.fields.values import Layout
from nnet.models.atoms.force_field import ForceField
from nnet.networks.atoms.base import AtomisticNetwork
from nnet.networks.precision import default_dtype
from nnet.training.evaluation import evaluating
from nnet.training.seeding import generators_restored

__all__ = ["check_force_field"]

STEP = 1e-5  # of finite differences: in Å, or as a strain
FINITE_DIFFERENCE_TOLERANCE = 1e-5
MAX_COMPONENTS = 18  # of a structure's forces, for finite differences
MAX_ATOMS = 500  # in a supercell
VECTORS = ("forces", "displacement")

Row = dict[str, Any]  # what a model predicts for one structure


class Comparison(NamedTuple):
    atoms: ase.Atoms
    found: Row
    expected: Row


class Check(NamedTuple):
    compare: Callable[[AtomModel, Sequence[ase.Atoms]], Iterator[Comparison]]  # yields nothing if it does not apply
    failure: str  # with a place for the name of an output
    cure: str


def check_force_field(
    model: AtomModel | AtomisticNetwork,
    structures: Sequence[ase.Atoms] | None = None,
    *,
    checks: Sequence[str] | None = None,
    tolerance: float = 1e-6,
) -> dict[str, float]:
    """Check the symmetries, the gradients and the batching of a force field, trained or not.

    The checks run on a copy, on the CPU and in float64. Weights that are all zero get small random values first.

    Args:
        model: A model of atoms, or a network, which is then given gradient forces.
        structures: What to check it on. The default is a molecule and, if the network takes them, a crystal smaller
            than the cutoff and a slab, of elements that the model knows, in each of its heads.
        checks: Some of "rotation", "translation", "permutation", "batching", "periodic_images", "extensivity",
            "forces" and "stress". The last two compare with finite differences. The default is all that apply:
            three need a periodic structure, and the last two need gradient forces.
        tolerance: The largest error, as a share of the largest value of the same output. Finite differences get at
            least 1e-5, and rotations at least the network's `rotation_tolerance`.

    Returns:
        The largest error of each check that ran.

    Raises:
        AssertionError: It names every check that failed, with the output, the error and the usual cause.

    Example:
        ```python
        def test_my_network():
            nnet.testing.check_force_field(MyNetwork())
        ```
    """
    checks = [checks] if isinstance(checks, str) else checks
    for name in checks or ():
        one_of("a check", name, list(CHECKS))
    errors = {}
    failures = []
    with generators_restored(), default_dtype(torch.float64):
        torch.manual_seed(0)
        model = _precise_copy(model)
        structures = _structures_for(model, structures)
        scales = _scales(model, structures)
        for name in CHECKS if checks is None else checks:
            differences = list(_differences(CHECKS[name].compare(model, structures), scales))
            if not differences:
                if checks is not None:
                    raise UserError(
                        f"the check '{name}' does not apply to this model and these structures. Leave it out."
                    )
                continue
            errors[name], output, formula = max(differences)
            if errors[name] > (allowed := _tolerance_of(name, model, tolerance)):
                failures.append(
                    f"{name}: {CHECKS[name].failure.format(output)}, by {errors[name]:.1e} of the largest value, "
                    f"for {formula}. The tolerance is {allowed:.0e}. {CHECKS[name].cure}"
                )
    if "batching" in errors and not model.samples_interact and _has_batch_norm(model):
        failures.append("batching: batch norm ties the structures together in training. Set samples_interact = True.")
    if failures:
        raise AssertionError(
            "\n".join([f"{_name_of(model)} fails {len(failures)} of {len(errors)} checks.", *failures])
        )
    return errors


def _name_of(model: AtomModel) -> str:
    return type(getattr(model.network, "module", model.network)).__name__


def _has_batch_norm(model: AtomModel) -> bool:
    return any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in model.modules())


def _tolerance_of(name: str, model: AtomModel, tolerance: float) -> float:
    least = {"rotation": model.network.rotation_tolerance} | dict.fromkeys(
        ("forces", "stress"), FINITE_DIFFERENCE_TOLERANCE
    )
    return max(tolerance, least.get(name, 0.0))


def _precise_copy(given: AtomModel | AtomisticNetwork) -> AtomModel:
    if not isinstance(given, AtomModel | AtomisticNetwork):
        raise UserError(
            f"a {type(given).__name__} cannot be checked. Give a model of atoms or an AtomisticNetwork. "
            "nnet.networks.PyGAdapter makes one of a module that takes (z, pos, batch)."
        )
    if isinstance(given, AtomisticNetwork):
        model: AtomModel = ForceField(copy.deepcopy(given))
    else:
        with evaluating(given):
            model = copy.deepcopy(given).set_ema(None)
    model.cpu().double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():  # it would hide the faults of what it multiplies
                parameter.normal_(std=0.1)
        # Energies of thousands of eV would drown the network's share.
        model.normaliser.references.zero_()
        model.normaliser.energy_shift.zero_()
    return model


def _structures_for(model: AtomModel, given: Sequence[ase.Atoms] | None) -> list[ase.Atoms]:
    if given is not None:
        given = [given] if isinstance(given, ase.Atoms) else list(given)
        if not given or not all(isinstance(each, ase.Atoms) for each in given):
            raise UserError("structures must be a list of at least one ase.Atoms.")
        return [_unconstrained(each) for each in given]
    known = model.normaliser.seen.nonzero().flatten().tolist() or [each for each in model.network.elements if each]
    numbers = np.resize(sorted(known, key=lambda number: number not in (1, 6, 8))[:3], 6)
    # No two distances are equal, so a limit on the neighbours never falls among equidistant ones.
    positions = [(0.1, 0, 0), (1.5, 1.1, 0.4), (0.6, 0.9, 1.9), (-0.9, 0.8, 0.5), (0.9, -1.0, 0.3), (2.1, 0.2, 1.6)]
    cell = np.array([[3.1, 0.2, 0.0], [1.3, 2.9, 0.1], [0.4, -0.9, 3.4]])
    structures = [ase.Atoms(numbers, positions)]
    if model.network.takes_periodic:
        structures.append(ase.Atoms(numbers[:3], positions[:3], cell=cell, pbc=True))
        structures.append(ase.Atoms(numbers[:4], positions[:4], cell=1.2 * cell * [[1], [1], [0]], pbc=(1, 1, 0)))
    for atoms in structures:
        atoms.set_tags(np.arange(len(atoms)) % 3)
        if isinstance(model, ForceField):
            for each in model.input_embeddings:  # the largest value of training, or 1
                layout = model._input_layouts[each.name]
                value = np.full((layout.rows(len(atoms)), *layout.shape), each.high if each.layout else 1.0)
                (atoms.arrays if layout.per_atom else atoms.info)[each.name] = value if layout.per_atom else value[0]
    heads = getattr(model, "head_names", ())
    return [ase.Atoms(atoms, info=atoms.info | {"head": head}) for head in heads for atoms in structures] or structures


def _unconstrained(atoms: ase.Atoms) -> ase.Atoms:
    atoms = atoms.copy()
    atoms.set_constraint()
    return atoms


def _predict(model: AtomModel, structures: Sequence[ase.Atoms], batch_size: int = 1) -> list[Row]:
    """Return the outputs whose symmetries are known. Only the check of batching puts several structures in a batch."""
    try:
        rows = model.predict(structures, batch_size)
    except RuntimeError as error:
        if not any(word in str(error) for word in ("Double", "double", "float64")):
            raise
        raise AssertionError(
            f"{_name_of(model)} does not run in float64, as the checks need: {first_line(error)}. "
            "Take each tensor's type from the inputs in place of .float(), and keep constants in buffers."
        ) from error
    return [
        {name: row[name] for name in (model.target, *VECTORS, "stress", *_extra_targets(model)) if name in row}
        for row in rows
    ]


def _scales(model: AtomModel, structures: Sequence[ase.Atoms]) -> dict[str, float]:
    """Return the largest value of each output."""
    scales: dict[str, float] = {}
    for atoms, row in zip(structures, _predict(model, structures), strict=True):
        for name, value in row.items():
            if not np.isfinite(value).all():
                raise AssertionError(f"{_name_of(model)} gives {name} that is not finite for {_described(atoms)}.")
            scales[name] = max(scales.get(name, 0.0), float(np.abs(value).max()))
    if max(scales[name] for name in scales if name in VECTORS or not scales.keys() & VECTORS) < 1e-12:
        raise AssertionError(
            f"{_name_of(model)} gives only zeros on these structures, so the checks would show nothing. "
            "Give structures that are not at rest, with atoms within the cutoff."
        )
    if "forces" in scales:  # an energy may be near zero by chance, but not the work of the forces over 1 Å
        scales[model.target] = max(scales[model.target], scales["forces"])
    return scales


def _described(atoms: ase.Atoms) -> str:
    kind = "crystal" if atoms.pbc.all() else "slab or wire" if atoms.pbc.any() else "molecule"
    return f"the {kind} {atoms.get_chemical_formula()}"


def _differences(comparisons: Iterator[Comparison], scales: Mapping[str, float]) -> Iterator[tuple[float, str, str]]:
    for atoms, found, expected in comparisons:
        for name, value in expected.items():
            scale = max(scales.get(name, 0.0), np.abs(value).max(), 1e-12)
            error = float(np.abs(found[name] - value).max() / scale)
            yield np.inf if np.isnan(error) else error, name, _described(atoms)


def _extra_targets(model: AtomModel) -> dict[str, Layout]:
    """Return those that are numbers or vectors. Nothing is known of the symmetries of others."""
    return {name: layout for name, layout in model._target_layouts.items() if layout.shape in ((), (3,))}


def _per_atom(model: AtomModel, row: Row) -> list[str]:
    extra = [name for name, layout in _extra_targets(model).items() if layout.per_atom]
    return [name for name in (*VECTORS, *extra) if name in row]


def _rotation(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    rotation = Rotation.random(random_state=3).as_matrix()
    for atoms in structures:
        turned = atoms.copy()
        turned.positions = atoms.positions @ rotation.T
        turned.cell = atoms.cell.array @ rotation.T
        for values in (turned.info, turned.arrays):  # an input such as an electric field turns too
            inputs = [name for name, layout in model._input_layouts.items() if layout.shape == (3,) and name in values]
            values.update({name: np.asarray(values[name]) @ rotation.T for name in inputs})
        before, after = _predict(model, [atoms, turned])
        vectors = [*VECTORS, *(name for name, layout in _extra_targets(model).items() if layout.shape)]
        expected = before | {name: before[name] @ rotation.T for name in vectors if name in before}
        if "stress" in before:
            stress = rotation @ voigt_6_to_full_3x3_stress(before["stress"]) @ rotation.T
            expected["stress"] = full_3x3_to_voigt_6_stress(stress)
        yield Comparison(atoms, after, expected)


def _translation(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    for atoms in structures:
        moved = atoms.copy()
        moved.translate([11.3, -7.1, 0.6])
        yield Comparison(atoms, *_predict(model, [moved, atoms]))


def _permutation(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    for atoms in structures:
        order = np.roll(np.arange(len(atoms))[::-1], 2 if len(atoms) > 2 else 0)
        before, after = _predict(model, [atoms, atoms[order]])
        yield Comparison(atoms, after, before | {name: before[name][order] for name in _per_atom(model, before)})


def _batching(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    rattled = structures[0].copy()
    rattled.rattle(0.1)
    lone = structures[0][:1]
    lone.pbc = False
    batch = [structures[0], lone, *structures[1:], rattled]
    yield from map(Comparison, batch, _predict(model, batch, len(batch)), _predict(model, batch))


def _periodic_images(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    for atoms in (each for each in structures if each.pbc.any()):
        moved = atoms.copy()
        moved.positions += (np.random.default_rng(0).integers(-7, 8, (len(atoms), 3)) * atoms.pbc) @ atoms.cell.array
        yield Comparison(atoms, *_predict(model, [moved, atoms]))


def _extensivity(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    if not all(layout.per_atom for layout in model._input_layouts.values()):
        return  # nothing says what such an input becomes in a supercell: a charge grows, and a temperature does not
    for atoms in (each for each in structures if each.pbc.any()):
        repeats = np.ones(3, dtype=int)
        repeats[atoms.pbc.argmax()] = 2
        if 6 * len(atoms) <= MAX_ATOMS:
            repeats[np.flatnonzero(atoms.pbc)[-1]] = 3
        copies = int(repeats.prod())
        cell, supercell = _predict(model, [atoms, atoms.repeat(repeats)])
        expected = {name: value for name, value in cell.items() if name not in _extra_targets(model)}
        expected |= {name: np.concatenate([cell[name]] * copies) for name in _per_atom(model, cell)}
        if not isinstance(model, ForceField):  # another task pools its target as it chooses
            expected.pop(model.target, None)
        elif model.network.extensive:
            expected["energy"] = copies * cell["energy"]
        elif _has_gradient_forces(model):
            expected |= {name: expected[name] / copies for name in ("forces", "stress") if name in expected}
        yield Comparison(atoms, supercell, expected)


def _has_gradient_forces(model: AtomModel) -> bool:
    return isinstance(model, ForceField) and model.forces == "gradient"


def _slope(model: AtomModel, forward: ase.Atoms, backward: ase.Atoms) -> float:
    higher, lower = _predict(model, [forward, backward])
    return (higher["energy"] - lower["energy"]) / (2 * STEP)


def _forces(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    for atoms in structures if _has_gradient_forces(model) else ():
        components = np.random.default_rng(0).permutation(3 * len(atoms))[:MAX_COMPONENTS]
        slopes = []
        for component in components:
            moved = atoms.copy(), atoms.copy()
            for each, sign in zip(moved, (1, -1), strict=True):
                each.positions[divmod(component, 3)] += sign * STEP
            slopes.append(_slope(model, *moved))
        (row,) = _predict(model, [atoms])
        yield Comparison(atoms, {"forces": row["forces"].ravel()[components]}, {"forces": -np.array(slopes)})


def _stress(model: AtomModel, structures: Sequence[ase.Atoms]) -> Iterator[Comparison]:
    for atoms in (each for each in structures if each.pbc.all() and _has_gradient_forces(model)):
        slopes = []
        for row, column in [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]:
            strain = np.zeros((3, 3))
            strain[row, column] = STEP
            strained = atoms.copy(), atoms.copy()
            for each, sign in zip(strained, (1, -1), strict=True):
                each.set_cell(atoms.cell.array @ (np.eye(3) + sign * (strain + strain.T) / 2), scale_atoms=True)
            slopes.append(_slope(model, *strained))
        yield Comparison(atoms, _predict(model, [atoms])[0], {"stress": np.array(slopes) / atoms.get_volume()})


_NO_IMAGES = "Take distances from graph.vectors: differences of graph.pos miss the periodic images."
CHECKS = {
    "rotation": Check(
        _rotation,
        "a rotated structure gives other {} than expected",
        "Look for components of vectors that enter a layer or a nonlinearity as if they were scalars.",
    ),
    "translation": Check(
        _translation, "a shifted structure gives other {}", "Use differences of positions, never a position itself."
    ),
    "permutation": Check(
        _permutation,
        "reordered atoms give other {} than expected",
        "Look for a use of an atom's index, or of the order of atoms or edges.",
    ),
    "batching": Check(
        _batching,
        "a batch gives other {} than each structure alone",
        "Look for a mean, a softmax or a neighbour search over the whole batch, and go by graph.structure.",
    ),
    "periodic_images": Check(_periodic_images, "atoms moved by lattice vectors give other {}", _NO_IMAGES),
    "extensivity": Check(
        _extensivity,
        "a supercell gives other {} than its cell implies",
        f"Sum the energy over atoms, with no term per structure, or set extensive = False for a mean. {_NO_IMAGES}",
    ),
    "forces": Check(
        _forces,
        "the {} differ from finite differences of the energy",
        "Look for detach(), no_grad, NumPy or rounding between the geometry and the energy.",
    ),
    "stress": Check(
        _stress,
        "the {} differs from finite differences of the energy",
        "Look for detach(), no_grad or NumPy between the energy and graph.cell, graph.pos or graph.vectors.",
    ),
}
