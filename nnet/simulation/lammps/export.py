"""What `--mode export` writes: the model, and the lines that a LAMMPS script includes."""

import logging
import sys
import sysconfig
from pathlib import Path
from string import Template

import ase
import numpy as np
from ase.data import chemical_symbols, covalent_radii

import nnet
from nnet.datasets.atoms.sample import as_sample
from nnet.errors import UserError
from nnet.files import atomic_write, make_folder
from nnet.models.atoms.batch import to_structure
from nnet.models.atoms.force_field import ForceField, require_force_field
from nnet.models.model import Model
from nnet.simulation.committee import Committee
from nnet.simulation.engine.potential import Potential

log = logging.getLogger(__name__)

FRAGMENT = Template('''\
# An nnet potential for $elements. Include this file in place of pair_style and pair_coeff,
# once the box, the atom types and their masses exist. It needs "units metal".
#
# Define any of these before it, or pass them with -var:
#   variable nnet_elements string "$example"   # of each atom type; by default from type labels or masses
#   variable nnet_model string model.ckpt   # if this folder has moved
#   variable nnet_compile string on   # auto, on or off
#   variable nnet_dtype string float64
# Likewise nnet_device, nnet_head, nnet_config and nnet_memory_budget, as for nnet.Calculator.

if "$$(is_available(fix,python/invoke)&&is_available(pair,mliap)) == 0" then &
    "print 'ERROR: nnet needs a LAMMPS with the packages ML-IAP and PYTHON. That of conda-forge has both.'" "quit 1"

python nnet_attach input 1 SELF format p here """
def nnet_attach(handle):
    import importlib.util, sys
    if sys.version_info[:2] == $version:
        sys.path += $search_path
    if not (importlib.util.find_spec("nnet") and importlib.util.find_spec("torch")):
        raise ImportError("The Python of this LAMMPS lacks nnet. Install it: " + sys.prefix + "/bin/pip install nnet")
    from nnet.simulation.lammps.start import start
    start(handle, $defaults)
"""
python nnet_attach invoke
''')


def require_for_lammps(model: Model) -> ForceField:
    """Refuse what is plain from the model's arguments."""
    force_field = require_force_field(model, "LAMMPS")
    if force_field.forces != "gradient":
        raise UserError(
            "this model's forces are direct, so they do not conserve energy, and dynamics in LAMMPS would heat up. "
            "Train or fine-tune it with forces=gradient. For relaxations, use --mode relaxation."
        )
    has_own_forward = getattr(force_field.forward, "__func__", None) is not ForceField.forward
    if has_own_forward or force_field._forward_hooks or force_field._forward_pre_hooks:
        raise UserError(
            f"{type(model).__name__} has a `forward` or a hook of its own, which LAMMPS would not call. "
            "Move that term into the network's per-atom energies, or use nnet.Calculator."
        )
    return force_field


def check_for_lammps(potential: Potential) -> None:
    """Refuse a model that needs more than LAMMPS hands over: the elements, and the vectors between neighbours."""
    model = require_for_lammps(potential.model)
    if model.normaliser.tagged:
        raise UserError("this model needs OC20's tags, which LAMMPS lacks. Train a network with tags=False.")
    if names := [name for name, layout in model._input_layouts.items() if layout.per_atom or layout.shape]:
        raise UserError(f"LAMMPS cannot pass the input '{names[0]}', which is not one number. Train without it.")
    if not potential.is_staged and not {"energies", "stresses"} <= _probe(potential).keys():
        raise UserError(
            f"LAMMPS needs an energy per atom, computed from graph.vectors alone, and {type(model.network).__name__} "
            "gives none. Return AtomOutputs(energies=) from a network of your own, or use nnet.Calculator."
        )


def _probe(potential: Potential) -> dict[str, np.ndarray]:
    model = potential.model
    number = known_elements(model)[0]
    corners = np.array([[0, 0, 0], [1, 0, 0], [0.4, 0.9, 0], [0.5, 0.3, 1]])
    atoms = ase.Atoms([number] * 4, 2.2 * covalent_radii[number] * corners, cell=[100] * 3)
    atoms.pbc = model.network.takes_periodic
    atoms.info |= {each.name: each.mean for each in model.input_embeddings}
    atoms.info |= {"head": model.head_names[0]} if model.head_names else {}
    return potential.predict([to_structure(as_sample(atoms), model.network)], per_atom=True)[0]


def known_elements(model: ForceField) -> list[int]:
    seen: list[int] = model.normaliser.seen.nonzero().flatten().tolist()
    return seen or [number for number in model.network.elements if number]


def _literal(value: object) -> str:
    """Write Python that holds no double quote, since three would end LAMMPS's string."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "'" + str(value).encode("unicode_escape").decode().replace("'", r"\x27").replace('"', r"\x22") + "'"


def export(model: ForceField, checkpoint: Path | None, config: Path | None, folder: Path) -> None:
    """`checkpoint` is the model's, if it has one of ours. `config` defines it, if it cannot be opened without."""
    check_for_lammps(Committee.open(model, None, "cpu", "float64", "off", None, "LAMMPS").members[0])
    make_folder(folder, "Choose another with --callback_path.")
    folder = folder.absolute()
    if checkpoint is None:
        model.save(folder / "model.ckpt")
    else:
        contents = checkpoint.read_bytes()
        with atomic_write(folder / "model.ckpt") as file:
            file.write(contents)
    symbols = [chemical_symbols[number] for number in known_elements(model)]
    search_path = [str(Path(nnet.__file__).parents[1]), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    text = FRAGMENT.substitute(
        elements=" ".join(symbols),
        example=" ".join(symbols[:2]),
        version=sys.version_info[:2],
        search_path=_literal(list(dict.fromkeys(search_path))),
        defaults=_literal({"model": folder / "model.ckpt"} | ({"config": config.absolute()} if config else {})),
    )
    with atomic_write(folder / "lammps.in") as file:
        file.write(text.encode())
    log.info("Wrote %s. Include it in a LAMMPS script, in place of pair_style and pair_coeff.", folder / "lammps.in")
