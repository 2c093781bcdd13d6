"""Editors, type checkers and the API reference can see every public name."""

import dataclasses
import inspect
import pkgutil
import runpy
import subprocess
import sys

import pytest
from harness import ROOT

API = runpy.run_path(str(ROOT / "docs/generate_api.py"))["public_api"]()
PUBLIC = [public for found in API.values() for public in found]
# They inherit Python's or torch's.
WITHOUT_A_CONSTRUCTOR = ("nnet.UserError", "nnet.networks.AtomisticNetwork", "nnet.networks.Field")


def explained(public, *kinds):
    sections = public.docstring.parsed if public.docstring else []
    items = [item for section in sections if section.kind.value in kinds for item in section.value]
    return {item.name.lstrip("*") for item in items if item.description}


@pytest.mark.parametrize("name", API)
def test_every_public_name_is_listed_by_dir_and_by_the_reference(name):
    module = pkgutil.resolve_name(name)
    assert set(module.__all__) <= set(dir(module))
    headings = (ROOT / "docs/api.md").read_text()
    assert not [each for each in module.__all__ if f"# `{name}.{each}`\n" not in headings]


def test_every_public_name_has_a_docstring():
    undocumented = [public for public in PUBLIC if not public.docstring]
    in_class = [
        each for each in undocumented if each.is_attribute and each.name in explained(each.parent, "attributes")
    ]
    missing = [public.path for public in undocumented if public not in in_class]
    assert not missing, ", ".join(missing)


def test_a_docstring_explains_every_argument_and_no_other():
    wrong = {}
    for public in PUBLIC:
        current = pkgutil.resolve_name(public.path)
        if public.is_attribute or public.path in WITHOUT_A_CONSTRUCTOR:
            continue
        arguments = inspect.signature(current).parameters.keys() - {"self"}
        is_record = dataclasses.is_dataclass(current) or hasattr(current, "_fields")
        fields = explained(public, "attributes") & arguments if is_record else set()
        if difference := arguments ^ (explained(public, "parameters") | fields):
            wrong[public.path] = sorted(difference)
    assert not wrong, str(wrong)


@pytest.mark.slow
def test_mypy_accepts_the_public_names_and_rejects_a_misspelt_name_or_argument(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import nnet\n"
        "nnet.models.ForceField(nnet.networks.SchNet(), force_weight=10.0)\n"
        "nnet.models.ForceFeild(nnet.networks.SchNet())\n"
        "nnet.models.ForceField(nnet.networks.SchNet(), force_weight='10')\n"
        "nnet.networks.SchNet(chanels=8)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = [(line.split(":")[1], line.split()[-1]) for line in result.stdout.splitlines() if ": error: " in line]
    assert errors == [("3", "[attr-defined]"), ("4", "[arg-type]"), ("5", "[call-arg]")], result.stdout + result.stderr
