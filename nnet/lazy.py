"""Public names that import their module on first use, so that `--help` and other domains never pay for them."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def lazy_exports(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a package whose `__init__.py` imports its names under `TYPE_CHECKING`.

    Those imports are read from `file`, so that type checkers and Python find each name in the same module.
    """
    (if_type_checking,) = (node for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, ast.If))
    imports = [node for node in if_type_checking.body if isinstance(node, ast.ImportFrom)]
    modules = {alias.name: str(node.module) for node in imports for alias in node.names}

    def get_name(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        if modules[name] == package:
            return import_module(f"{package}.{name}")
        return getattr(import_module(modules[name]), name)

    def list_names() -> list[str]:
        module = sys.modules[package]
        return [*module.__all__, *(name for name in vars(module) if name.startswith("__"))]

    return get_name, list_names
