"""The tutorial's own commands, and the calculator and the report on the model that they train."""

import json
import re
import shlex
from contextlib import chdir
from html.parser import HTMLParser

import ase.build
import ase.io
import numpy as np
import pytest
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from force_fields import BUILDERS, force_field
from harness import ROOT, Command
from real_lammps import PROGRAMS, lmp
from structures import rattled_crystals

import nnet
from nnet.inference.curves import curves

POTENTIAL = "-c", "configs/custom/potential.py"
MARKUP = "</td><script>alert('$x$ & y')</script>"


def verdicts(folder):
    return {
        name: each["verdict"]
        for name, each in json.loads((folder / "results/report.json").read_text())["checks"].items()
    }


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.slow
def test_the_tutorial_leads_to_a_model_that_passes_and_conserves_energy(tmp_path):
    names = {}
    tutorial = (ROOT / "docs/start/tutorial.md").read_text()
    for language, code in re.findall(r"```(sh|python|lammps)\n(.*?)```", tutorial, re.DOTALL):
        if language == "lammps":
            (tmp_path / "in.md").write_text(code)
        elif code.startswith(".lammps/"):
            assert code == ".lammps/bin/mpirun -np 2 .lammps/bin/lmp -in in.md\n"
        elif language == "sh":
            assert code.startswith("python main.py ")
            Command(*shlex.split(code)[2:], cwd=tmp_path).wait().succeeded()
        else:
            with chdir(tmp_path):
                exec(code, names)
    assert len(names["energies"]) == 101 and np.ptp(names["energies"]) < 1e-4
    found = verdicts(tmp_path / "callbacks/custom/potential")
    assert "no isolated atom of Cu, Au" in (tmp_path / "callbacks/custom/potential/results/report.html").read_text()
    assert len(found) == 9 and set(found.values()) == {"pass"}, found

    relaxed = []
    for calculator in (names["atoms"].calc, names["EMT"]()):
        atoms = ase.build.bulk("Cu", a=3.65, cubic=True)
        atoms.symbols[0], atoms.calc = "Au", calculator
        assert BFGS(FrechetCellFilter(atoms), logfile=None).run(0.005, 30)
        relaxed.append(atoms.cell[0, 0])
    assert relaxed[0] == pytest.approx(relaxed[1], rel=0.003)

    if not (PROGRAMS / "lmp").exists():
        pytest.skip("the last step needs `make lammps`")
    result = lmp(tmp_path, "-in", "in.md", ranks=2)
    assert result.returncode == 0, result.stdout
    assert float(re.findall(r"constant is ([\d.]+) angstrom", result.stdout)[-1]) == pytest.approx(3.75, abs=0.025)


@pytest.fixture
def crystals(tmp_path):
    structures = rattled_crystals(24)
    for atoms in structures:
        atoms.info["config_type"] = MARKUP
    ase.io.write(tmp_path / "<b>.xyz", structures)
    return "data=<b>.xyz", "size=small", "--callback_path", "run"


def test_the_report_flags_an_undertrained_model_and_keeps_users_strings_as_text(cli, tmp_path, crystals):
    cli(*POTENTIAL, *crystals, "--max_steps", 2).succeeded()
    cli(*POTENTIAL, *crystals, "-m", "report", "--md_steps", 10).succeeded()
    found, page = verdicts(tmp_path / "run"), Page(tmp_path / "run/results/report.html")
    assert [found[name] for name in ("curves", "parity", "rotation", "gradient")] == ["caution", "fail", "pass", "pass"]
    assert MARKUP in page.texts and not {"script", "b", "link"} & set(page.tags) and page.tags.count("img") == 5
    assert all(address.startswith(("#", "data:image/png")) for address in page.addresses)


def test_the_report_flags_direct_forces(cli, tmp_path, crystals):
    cli(*POTENTIAL, *crystals, "forces=direct", "epochs=10").succeeded()
    cli(*POTENTIAL, *crystals, "-m", "report", "--md_steps", 100).succeeded()
    found = verdicts(tmp_path / "run")
    assert found["gradient"] == "fail" and found["dynamics"] != "pass" and found["rotation"] == "pass"
    assert found["curves"] == "caution"  # it has finished, but in very few steps


def test_the_calculator_has_ases_own_derivatives_and_no_stress_for_a_molecule():
    atoms = rattled_crystals(1)[0]
    atoms.calc = calculator = nnet.Calculator(
        force_field(BUILDERS["GauntNet-degree_three"], "gradient").float(), dtype="float64"
    )
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-6)
    with pytest.raises(PropertyNotImplementedError, match="periodic along all three axes"):
        calculator.get_stress(ase.build.molecule("H2O"))


def test_several_checkpoints_give_their_mean_and_spread(tmp_path):
    models, atoms = [force_field(BUILDERS["GauntNet-with_head"], "gradient") for _ in range(3)], rattled_crystals(1)[0]
    for number, model in enumerate(models):
        model.save(tmp_path / f"{number}.ckpt")
    calculator = nnet.Calculator(sorted(tmp_path.glob("*.ckpt")))
    for name in ("energy", "forces", "stress"):
        values = [model.predict([atoms])[0][name] for model in models]
        np.testing.assert_allclose(calculator.get_property(name, atoms), np.mean(values, axis=0))
        np.testing.assert_allclose(calculator.get_property(f"{name}_std", atoms), np.std(values, axis=0, ddof=1))


@pytest.mark.parametrize(("steps", "verdict"), [([6000], "skipped"), ([3000, 6000], "caution")])
def test_a_long_run_that_validates_only_at_its_end_is_not_called_undertrained(steps, verdict):
    records = [{"split": "val", "samples": 30, "step": step, "forces_mae": 0.02} for step in steps]
    assert curves(records, step=6000, total_steps=6000).verdict == verdict
