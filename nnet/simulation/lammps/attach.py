"""Setting the pair style up from a running LAMMPS script."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from nnet.console import show_logs, silence_logs
from nnet.datasets.atoms.fields import HEAD
from nnet.errors import UserError, suggestion
from nnet.models.atoms.batch import symbols
from nnet.models.atoms.force_field import ForceField
from nnet.simulation.committee import Committee
from nnet.simulation.lammps.export import check_for_lammps, known_elements
from nnet.simulation.lammps.pair import Pair, stopping_on_errors
from nnet.subprocesses import keep_freed_memory

log = logging.getLogger(__name__)

PREFIX = "nnet_"  # of the script's variables that nnet reads
SETTINGS = ("model", "elements", "compile", "dtype", "device", "head", "config", "memory_budget")
OLDEST = 20250722
SAME_MASS = 0.05  # u: tables differ by less, and the nearest two elements, Ar and Ca, by more


def attach(handle: Any, defaults: Mapping[str, str]) -> None:
    from lammps import lammps

    lmp = lammps(ptr=handle)
    if lmp.extract_setting("world_rank") == 0:
        show_logs()
    else:
        silence_logs()
    with stopping_on_errors(lmp):
        _check_script(lmp)
        _attach(lmp, {**defaults, **_variables(lmp)})


def _variables(lmp: Any) -> dict[str, str]:
    names = [name for name in lmp.available_ids("variable") if name.startswith(PREFIX)]
    return {name.removeprefix(PREFIX): str(lmp.extract_variable(name)) for name in names}


def _check_script(lmp: Any) -> None:
    if lmp.version() < OLDEST:
        raise UserError(f"this LAMMPS is of {lmp.version()}, and nnet needs that of 22 July 2025 or a later one.")
    if (units := lmp.extract_global("units")) != "metal":
        raise UserError(f"the script has 'units {units}', and the potential works in eV and Å. Write 'units metal'.")
    if not lmp.extract_setting("box_exist"):
        raise UserError("there is no box yet. Include the potential after create_box, read_data or read_restart.")
    if not lmp.extract_setting("newton_pair"):
        raise UserError("the script has 'newton off', and ML-IAP needs it on. Remove that line.")


def _attach(lmp: Any, settings: Mapping[str, str]) -> None:
    import lammps.mliap

    try:
        lammps.mliap.activate_mliappy(lmp)
    except (ImportError, AttributeError):
        raise UserError(
            "this LAMMPS has ML-IAP without its Python. Build it with MLIAP_ENABLE_PYTHON, or use that of conda-forge."
        ) from None
    ranks = lmp.extract_setting("world_size")
    if ranks > 1 and lmp.get_mpi_comm() is None:
        raise UserError("several ranks need mpi4py in the Python of LAMMPS. Install it, or run without mpirun.")
    if lmp.extract_setting("universe_size") > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    keep_freed_memory()
    budget = _number("memory_budget", settings) if "memory_budget" in settings else None
    device = settings.get("device")
    if device is None and torch.cuda.device_count() > 1:
        device = f"cuda:{lmp.extract_setting('universe_rank') % torch.cuda.device_count()}"
    if not os.path.exists(path := os.path.expanduser(settings["model"])):
        raise UserError(f"{path} does not exist. Name the model with 'variable {PREFIX}model string PATH'.")
    arguments = settings.get("config"), device, settings.get("dtype"), settings.get("compile", "auto"), budget
    committee = Committee.open(path, *arguments, "LAMMPS")
    if len(committee.members) > 1:
        raise UserError(f"{path} holds a sweep, and LAMMPS takes one model. Choose one of its runs.")
    (potential,) = committee.members
    check_for_lammps(potential)
    if ranks > 1 and not potential.is_staged:
        log.warning("only a GauntNet is divided among ranks. With this network, each rank computes every atom.")
    numbers = _elements(lmp, settings, potential.model)
    told = {name: _number(name, settings) for name in _inputs(settings, potential.model)}
    lammps.mliap.load_unified(Pair(lmp, potential, numbers, told | {HEAD: _head(settings, committee)}))
    lmp.command("pair_style mliap unified EXISTS 0")
    lmp.command("pair_coeff * * " + " ".join(chemical_symbols[number] for number in numbers))


def _number(name: str, settings: Mapping[str, str]) -> float:
    try:
        return float(settings[name])
    except ValueError:
        raise UserError(f"the variable {PREFIX}{name} is '{settings[name]}'. Give a number.") from None


def _inputs(settings: Mapping[str, str], model: ForceField) -> tuple[str, ...]:
    known = (*SETTINGS, *model.extra_inputs)
    if unknown := [name for name in settings if name not in known]:
        hint = suggestion(PREFIX + unknown[0], [PREFIX + name for name in known])
        raise UserError(f"nnet has no use for the variable {PREFIX}{unknown[0]}.{hint} Rename or remove it.")
    if missing := [name for name in model.extra_inputs if name not in settings]:
        raise UserError(f"this model needs '{missing[0]}'. Give it as in 'variable {PREFIX}{missing[0]} equal 0'.")
    return model.extra_inputs


def _head(settings: Mapping[str, str], committee: Committee) -> str | None:
    heads = committee.models[0].head_names
    if len(heads) > 1 and "head" not in settings:
        raise UserError(f"this model's heads are {', '.join(heads)}. Choose with 'variable {PREFIX}head string NAME'.")
    return committee.checked_head(settings.get("head"))


def _elements(lmp: Any, settings: Mapping[str, str], model: ForceField) -> list[int]:
    """Return the atomic number of each atom type."""
    types = lmp.extract_setting("ntypes")
    known = known_elements(model)
    cure = f'Name the element of each type before the include, as in: variable {PREFIX}elements string "Si O"'
    if "elements" in settings:
        names = settings["elements"].replace(",", " ").split()
        if len(names) != types:
            raise UserError(f"{PREFIX}elements names {len(names)} elements, for {types} atom types. {cure}")
        if wrong := [name for name in names if name.capitalize() not in atomic_numbers]:
            raise UserError(f"{PREFIX}elements has '{wrong[0]}', which is no element. {cure}")
        numbers, origin = [atomic_numbers[name.capitalize()] for name in names], f"{PREFIX}elements"
    elif len(labelled := _labelled(lmp)) == types:
        numbers, origin = [labelled[each] for each in range(1, types + 1)], "their labels"
    else:
        numbers, origin = [_by_mass(lmp, each, cure) for each in range(1, types + 1)], "their masses"
    if missing := set(numbers) - set(known):
        raise UserError(
            f"by {origin}, the atom types include {symbols(missing)}, and the model knows only {symbols(known)}. "
            f"Train on that element too. If the types were misread: {cure[0].lower()}{cure[1:]}"
        )
    mapping = ", ".join(f"{place} is {chemical_symbols[number]}" for place, number in enumerate(numbers, 1))
    log.info("nnet: by %s, atom type %s.", origin, mapping)
    return numbers


def _labelled(lmp: Any) -> dict[int, int]:
    """Return the atomic number of each type whose label is an element's symbol."""
    lmp.set_show_error(0)
    try:
        found = [symbol for symbol in chemical_symbols[1:] if lmp.eval(f"is_typelabel(atom,{symbol})")]
    except Exception:  # a script without labels
        return {}
    finally:
        lmp.set_show_error(1)
    return {int(lmp.eval(f"label2type(atom,{symbol})")): atomic_numbers[symbol] for symbol in found}


def _by_mass(lmp: Any, atom_type: int, cure: str) -> int:
    masses = lmp.extract_atom("mass")
    mass = masses[atom_type] if masses else 0.0
    matches = np.flatnonzero(np.abs(atomic_masses[1:] - mass) < SAME_MASS) + 1
    if len(matches) != 1 or mass == 1:  # scripts that move nothing often give every type the mass 1
        fault = f"the mass {mass:g}, which does not tell its element" if mass else "no mass yet"
        raise UserError(f"atom type {atom_type} has {fault}. {cure}")
    return int(matches[0])
