"""GauntNet's training step as one graph. Most tests run the traced graph as it is, since kernels take a minute."""

import ase.io
import pytest
import torch
from force_fields import GAUNT, perturbed
from generated_labels import polar_molecules
from structures import labelled_slabs, rattled_crystals, with_labels

import nnet
from nnet.training.data.sources import Source


@pytest.fixture
def traces(monkeypatch):
    """Collect the graphs that would be compiled."""
    graphs = []
    monkeypatch.setattr("nnet.training.compile.blocks.missing_compiler", lambda _: None)
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda graph, *_, **__: graphs.append(graph) or graph)
    return graphs


def trained(data, choice, forces="gradient", blocks=1, fit=(), **arguments):
    torch.manual_seed(0)
    network = nnet.networks.GauntNet(**GAUNT, blocks=blocks, max_degree=2, force_head=forces == "direct")
    arguments.setdefault("optimizer", lambda model: torch.optim.SGD(model.parameters(), lr=1e-3))
    model = nnet.models.ForceField(perturbed(network), forces=forces, **arguments).double()
    model.fit(data, **{"epochs": 1, "batch_size": 3, "compile": choice} | dict(fit))
    return model.state_dict()


def assert_same_training(data, choice="on", **arguments):
    eager, whole = (trained(data, each, **arguments) for each in ("off", choice))
    for name, value in eager.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(whole[name], value, rtol=1e-9, atol=1e-11, equal_nan=True)


def of_many_sizes():
    """In batches of 3, the last has one structure."""
    return [*labelled_slabs(5), *rattled_crystals(4), with_labels(ase.Atoms("Cu2", [(0, 0, 0), (0, 0, 2.2)]))]


class ShiftsTheWeights(nnet.Callback):
    def after_step(self, run):
        run.model.energy_weight *= 2


def test_one_graph_trains_as_eager_code_does_on_any_size_and_follows_the_loss_weights(traces):
    fit = {"callbacks": [ShiftsTheWeights()], "accumulated_steps": 2}
    assert_same_training(of_many_sizes(), physical_limits=True, stress_weight=10, fit=fit)
    assert len(traces) == 1


def test_heads_and_extra_fields_train_as_in_eager_code(traces):
    sets = {"first": polar_molecules(3), "second": polar_molecules(3, seed=1)}
    assert_same_training(sets, forces="direct", extra_targets=["charges", "dipole"], extra_inputs=["gap"], loss="huber")
    assert len(traces) == 1


def test_a_batch_without_edges_trains_as_in_eager_code(traces):
    pairs = [with_labels(ase.Atoms("Cu2", [(0, 0, 0), (0, 0, length)])) for length in (2.2, 9, 2.4)]
    assert_same_training(pairs, forces="direct", fit={"batch_size": 1})


def test_a_failure_to_compile_is_an_error_if_asked_for_and_otherwise_a_message(traces, monkeypatch, messages):
    monkeypatch.setattr("nnet.training.compile.blocks.STEPS_THAT_REPAY_WHOLE", {"cpu": 0})
    monkeypatch.delattr("torch._inductor.standalone_compile")
    assert_same_training(rattled_crystals(4), "auto")
    assert messages.text.count("training goes on without compilation: compiling failed") == 1
    with pytest.raises(nnet.UserError, match=r"cannot compile the training step.*--compile off"):
        trained(rattled_crystals(4), "on")


def test_a_hook_that_is_added_during_the_run_is_called(traces, monkeypatch, messages):
    calls = []

    class AddsAHook(nnet.Callback):
        def after_step(self, run):
            if run.step == 1:
                run.model.network.register_forward_hook(lambda *_: calls.append(run.step))

    monkeypatch.setattr("nnet.training.compile.blocks.STEPS_THAT_REPAY_WHOLE", {"cpu": 0})
    trained(rattled_crystals(9), "auto", "direct", fit={"callbacks": [AddsAHook()]})
    assert calls == [1, 2] and "has gained a hook" in messages.text


@pytest.mark.slow
def test_the_generated_kernels_train_as_eager_code_does():
    assert_same_training(of_many_sizes(), blocks=2, physical_limits=True, stress_weight=10)


def test_samples_are_preprocessed_once_unless_a_users_code_could_change_them(tmp_path, monkeypatch):
    class Augmented(nnet.datasets.Structures):
        pass

    reads = []
    read = Source.read
    monkeypatch.setattr(Source, "read", lambda *given: reads.append(given) or read(*given))
    ase.io.write(tmp_path / "a.xyz", rattled_crystals(4))
    weights, later_reads = [], []
    for dataset, callbacks in [
        (nnet.datasets.Structures, []),
        (Augmented, []),
        (nnet.datasets.Structures, [nnet.Callback()]),
    ]:
        reads.clear()
        weights.append(trained(dataset(tmp_path / "a.xyz"), "off", fit={"epochs": 2, "callbacks": callbacks}))
        later_reads.append(sum(given[3:] == (1,) for given in reads))
    assert later_reads == [0, 4, 4]
    assert torch.equal(weights[0]["network.embedding.weight"], weights[1]["network.embedding.weight"])
