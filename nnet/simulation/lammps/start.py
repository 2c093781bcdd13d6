"""What an exported `lammps.in` calls, so its arguments are fixed. It readies the Python that LAMMPS embeds."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def start(handle: Any, defaults: Mapping[str, str]) -> None:
    if not find_spec("lammps"):
        # An embedded Python takes the packages of the first python3 on the PATH, such as an active venv's.
        prefix = str(Path("/proc/self/exe").resolve().parents[1])
        sys.path.append(sysconfig.get_path("platlib", "posix_prefix", {"platbase": prefix}))
    # LAMMPS has loaded a BLAS, whose functions would replace those of the same names in torch, which then crashes.
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        import_module("torch")
    finally:
        sys.setdlopenflags(flags)
    from nnet.simulation.lammps.attach import attach

    attach(handle, defaults)
