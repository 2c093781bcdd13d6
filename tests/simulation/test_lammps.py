"""`--mode export`, and the real LAMMPS on what it writes."""

import ase.build
import ase.io
import numpy as np
import pytest
from force_fields import GAUNT, GAUNT_V2, NETWORKS, perturbed
from generated_labels import charged_clusters
from real_lammps import REPORT, needs_lammps, reading, reported, run_script
from structures import rattled_crystals

import nnet

POTENTIAL = "-c", "configs/custom/potential.py"
FLOAT64 = "variable nnet_dtype string float64\n"
INCLUDE = "include run/results/export/lammps.in\n"


def with_lammps(test):
    return pytest.mark.slow(needs_lammps(test))


def trained(network=None, **arguments):
    network = network or nnet.networks.GauntNetV2(**GAUNT_V2, blocks=3)
    model = nnet.models.ForceField(network, physical_limits=True, **arguments)
    model.fit(rattled_crystals(4, symbols="Cu3Au"), max_steps=1)
    perturbed(model)
    model.normaliser.energy_shift += 0.3
    return model


@pytest.fixture
def export(cli, tmp_path):
    def export(model, folder="run"):
        model.save(tmp_path / "model.ckpt")
        return cli(*POTENTIAL, "--mode", "export", "-i", "model.ckpt", "--callback_path", folder)

    return export


def alloy(repeat=(3, 2, 2)):
    atoms = ase.build.bulk("Cu", a=3.7, cubic=True).repeat(repeat)
    atoms.symbols[::3] = "Au"
    atoms.set_cell(atoms.cell @ np.array([[1, 0, 0], [0.13, 0.98, 0], [-0.08, 0.17, 1.03]]), scale_atoms=True)
    atoms.rattle(0.15, seed=1)
    atoms.wrap()
    return atoms


def cluster_in_a_corner():
    """With several ranks, some own no atom. One atom has no neighbour."""
    atoms = alloy((1, 1, 1)) + ase.Atoms("Au", [[3, 3, 11]])
    return ase.Atoms(atoms.symbols, atoms.positions + 2, cell=[60, 60, 60])


def assert_as_the_calculator(folder, model, atoms, ranks=1, settings=FLOAT64):
    result = run_script(folder, reading(folder, atoms) + settings + INCLUDE + REPORT, ranks)
    assert result.returncode == 0, result.stdout
    calculator = nnet.Calculator(model, dtype="float64", compile="off")
    for name, value in reported(folder, atoms).items():
        expected = calculator.get_property(name, atoms)
        assert np.abs(expected).max() > 1e-6 or len(atoms) == 1
        np.testing.assert_allclose(value, expected, rtol=0, atol=1e-8, err_msg=name)
    return result.stdout


@with_lammps
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_triclinic_alloy_gives_the_calculators_results(export, tmp_path, ranks):
    export(model := trained()).succeeded()
    assert "by their masses, atom type 1 is Au, 2 is Cu" in assert_as_the_calculator(tmp_path, model, alloy(), ranks)


@with_lammps
@pytest.mark.parametrize("atoms", [alloy((1, 1, 1))[:2], cluster_in_a_corner()], ids=["tiny cell", "open"])
def test_tiny_cells_open_boundaries_and_ranks_without_atoms(export, tmp_path, atoms):
    export(model := trained()).succeeded()
    assert_as_the_calculator(tmp_path, model, atoms, ranks=3)


@with_lammps
def test_ranks_that_work_in_pieces_agree_with_one_that_does_not(export, tmp_path):
    export(model := trained()).succeeded()
    atoms = alloy((5, 2, 2))
    atoms = atoms[atoms.get_scaled_positions()[:, 0] < 0.56]
    assert_as_the_calculator(tmp_path, model, atoms, 2, FLOAT64 + "variable nnet_memory_budget equal 2e-4\n")


@with_lammps
def test_compiled_code_exchanges_features_too(export, tmp_path):
    export(model := trained(nnet.networks.GauntNetV2(**GAUNT_V2, blocks=2, max_degree=1))).succeeded()
    settings = FLOAT64 + "variable nnet_compile string on\n"
    assert "Compiling the potential" in assert_as_the_calculator(tmp_path, model, alloy(), 2, settings)


@with_lammps
def test_another_network_with_a_neighbour_limit_is_pooled(export, tmp_path):
    export(model := trained(NETWORKS["SchNet"]["capped"]())).succeeded()
    assert "each rank computes every atom" in assert_as_the_calculator(tmp_path, model, alloy(), ranks=2)


@with_lammps
def test_a_script_chooses_the_head_and_gives_the_inputs(export, tmp_path):
    model = nnet.models.ForceField(nnet.networks.GauntNet(**GAUNT, blocks=2), extra_inputs=["charge"])
    model.fit({"a": charged_clusters(5), "b": charged_clusters(5, seed=1)}, max_steps=1)
    export(perturbed(model)).succeeded()
    (atoms,) = charged_clusters(1)
    atoms = ase.Atoms(atoms.symbols, atoms.positions + 10, cell=[20] * 3, info={"head": "b", "charge": 1})
    settings = FLOAT64 + "variable nnet_head string b\nvariable nnet_charge equal 1\n"
    assert_as_the_calculator(tmp_path, model, atoms, 2, settings)


@with_lammps
def test_npt_on_two_ranks_follows_one_as_atoms_change_owners(export, tmp_path):
    export(trained()).succeeded()
    dynamics = """
        velocity all create 3000 7 loop geom
        fix move all npt temp 3000 3000 0.1 tri 0 0 0.2
        timestep 0.004
        run 60
        print "$(vol:%.17g) $(pe:%.17g) $(temp:%.17g)" file end.txt
    """
    ends = []
    for ranks in (1, 2):
        result = run_script(tmp_path, reading(tmp_path, alloy()) + FLOAT64 + INCLUDE + dynamics, ranks, in_venv=True)
        assert result.returncode == 0, result.stdout
        ends.append(np.loadtxt(tmp_path / "end.txt"))
    assert abs(ends[0][0] / alloy().get_volume() - 1) > 1e-3
    np.testing.assert_allclose(*ends, rtol=1e-8)


@with_lammps
def test_minimising_and_including_again_after_a_restart(export, tmp_path):
    export(model := trained()).succeeded()
    script = reading(tmp_path, alloy()) + FLOAT64 + INCLUDE + "minimize 0 0 3 20\nwrite_restart state\n"
    script += "write_data end.data nocoeff\nclear\nread_restart state\nreset_timestep 0\n" + INCLUDE + INCLUDE + REPORT
    result = run_script(tmp_path, script, ranks=2)
    assert result.returncode == 0, result.stdout
    end = ase.io.read(tmp_path / "end.data", format="lammps-data")
    energies = [nnet.Calculator(model, dtype="float64").get_potential_energy(atoms) for atoms in (end, alloy())]
    assert reported(tmp_path, end)["energy"] == pytest.approx(energies[0], abs=1e-8) and energies[0] < energies[1]


@with_lammps
def test_labels_or_a_variable_name_the_elements_and_any_folder_name_will_do(export, tmp_path):
    folder = 'it\'s """$x # é'
    export(model := trained(), folder).succeeded()
    (tmp_path / "run/results/export").mkdir(parents=True)
    (tmp_path / folder / "results/export/lammps.in").rename(tmp_path / "run/results/export/lammps.in")
    for naming in ("labelmap atom 1 Au 2 Cu\n", 'variable nnet_elements string "au, CU"\n'):
        assert_as_the_calculator(tmp_path, model, alloy((1, 1, 1)), settings=FLOAT64 + "mass * 1.0\n" + naming)


@with_lammps
@pytest.mark.parametrize(
    ("old", "new", "ranks", "message"),
    [
        ("units metal", "units real", 2, "Write 'units metal'"),
        ("include", "mass 1 28.085\ninclude", 1, "the atom types include Si, and the model knows only Cu, Au"),
        ("include", "mass 1 1.0\ninclude", 1, "type 1 has the mass 1, which does not tell its element"),
        ("include", "variable nnet_elements string Cu\ninclude", 1, "names 1 elements, for 2 atom types"),
        ("include", "variable nnet_compil string on\ninclude", 1, "nnet_compile"),
        ("read_data", "#", 1, "there is no box yet"),
        ("compute energy", "set atom 1*2 x 1 y 1 z 1\ncompute energy", 2, "the atoms 1 and 2 are at one point"),
    ],
)
def test_a_fault_in_the_script_ends_every_rank_with_its_cure(export, tmp_path, old, new, ranks, message):
    export(trained()).succeeded()
    result = run_script(tmp_path, (reading(tmp_path, alloy()) + INCLUDE + REPORT).replace(old, new), ranks)
    assert result.returncode and message in result.stdout and "Traceback" not in result.stdout, result.stdout


def test_export_takes_the_best_checkpoint_as_the_calculator_does(cli, tmp_path):
    ase.io.write(tmp_path / "data.xyz", rattled_crystals(8))
    cli(*POTENTIAL, "data=data.xyz", "size=small", "epochs=1", "--callback_path", "run").succeeded()
    cli(*POTENTIAL, "--mode", "export", "--callback_path", "run").succeeded()
    folder = tmp_path / "run/results/export"
    assert (folder / "model.ckpt").read_bytes() == (tmp_path / "run/best.ckpt").read_bytes()
    assert str(folder / "model.ckpt") in (folder / "lammps.in").read_text()


def test_models_that_lammps_cannot_run_are_refused_at_export(export, tmp_path):
    direct = nnet.models.ForceField(NETWORKS["GauntNet"]["with_head"](), forces="direct")
    export(direct).refused("forces=gradient")
    export(nnet.models.ForceField(NETWORKS["CGCNN"]["capped"]())).refused("needs an energy per atom")
    assert not (tmp_path / "run/results/export").exists()


def test_a_term_outside_the_network_is_refused(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "import nnet\n"
        "class WithTerm(nnet.models.ForceField):\n"
        "    def forward(self, batch):\n"
        "        return super().forward(batch)\n"
        "model = WithTerm(nnet.networks.GauntNet())\n"
    )
    cli("-c", "own.py", "--mode", "export").refused("WithTerm has a `forward`")
