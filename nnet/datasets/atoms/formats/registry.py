"""The formats that are converted into the cache. A new one is a module, and a row here."""

from pathlib import Path

from nnet.datasets.atoms.formats import ase_database, ase_files, extxyz, id_prop, oc20_shards, qm9_xyz
from nnet.datasets.atoms.formats.base import Format
from nnet.datasets.atoms.formats.dft import abacus, aims, castep, espresso, gaussian, orca, outcar, vasprun
from nnet.datasets.atoms.formats.dft.cp2k import single_point, trajectory
from nnet.datasets.atoms.formats.training_sets import ani, deepmd, ml_ab, mtp_cfg, n2p2, pymatgen_json, sgdml, spice

# The first that recognises a path reads it.
FORMATS = (
    deepmd.FORMAT,
    oc20_shards.FORMAT,
    qm9_xyz.FORMAT,
    trajectory.FORMAT,
    extxyz.FORMAT,
    id_prop.FORMAT,
    sgdml.FORMAT,
    spice.FORMAT,
    ani.FORMAT,
    pymatgen_json.FORMAT,
    ase_database.FORMAT,
    abacus.FORMAT,
    abacus.DUMP,
    single_point.FORMAT,
    orca.FORMAT,
    orca.ENGRAD,
    espresso.FORMAT,
    aims.FORMAT,
    castep.FORMAT,
    gaussian.FORMAT,
    outcar.FORMAT,
    vasprun.FORMAT,
    ml_ab.FORMAT,
    mtp_cfg.FORMAT,
    n2p2.FORMAT,
    ase_files.ANY_FORMAT,
)
# In a folder, the first release found none of these, or only those that ASE knows by their name or first lines.
NEWLY_FOUND_FORMATS = (
    abacus.FORMAT,
    abacus.DUMP,
    aims.FORMAT,
    castep.FORMAT,
    gaussian.FORMAT,
    orca.FORMAT,
    orca.ENGRAD,
    single_point.FORMAT,
    ml_ab.FORMAT,
    mtp_cfg.FORMAT,
    n2p2.FORMAT,
    pymatgen_json.FORMAT,
    spice.FORMAT,
)


def format_of(path: Path) -> Format | None:
    return next((format for format in FORMATS if format.recognises(path)), None)
