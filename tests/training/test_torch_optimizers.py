"""torch's optimisers and schedulers through `Model.fit`, against a plain PyTorch loop."""

import collections
import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, TensorDataset

import nnet

X = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
POINTS = TensorDataset(X, X.sum(dim=1).sin())
POINTS.batch_size, POINTS.shuffle = 5, False
EPOCHS, STEPS = 3, 12


class Net(nnet.Model):
    def __init__(self, **training):
        super().__init__(**training)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body, self.head, self.unused = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(2, 2)

    def forward(self, batch):
        return self.head(self.body(batch[0]).tanh())[:, 0]

    def losses(self, batch):
        return {"error": (self(batch) - batch[1]).square().sum()}


def in_groups(model, lr=0.01):
    matrices = [each for each in model.parameters() if each.ndim > 1]
    vectors = [each for each in model.parameters() if each.ndim <= 1]
    return optim.AdamW([{"params": matrices, "weight_decay": 0.3}, {"params": vectors, "lr": 2 * lr}], lr=lr)


def one_cycle(optimizer, total_steps):
    return schedulers.OneCycleLR(optimizer, [0.05, 0.1], total_steps=total_steps)


class Halving(schedulers.LRScheduler):
    """A user's scheduler, which keeps a function, NumPy values and another scheduler."""

    def __init__(self, optimizer):
        self.inner = schedulers.ExponentialLR(optimizer, 0.9)
        self.shape, self.factors = lambda step: np.float64(1 + step % 2), np.array([1.0, 0.5])
        super().__init__(optimizer)

    def get_lr(self):
        self.inner.last_epoch += 1
        return [rate * self.shape(self.inner.last_epoch) * self.factors[1] for rate in self.base_lrs]


SCHEDULES = {
    "one cycle": one_cycle,
    "sequential": lambda optimizer, steps: schedulers.SequentialLR(
        optimizer,
        [schedulers.LinearLR(optimizer, 0.1, total_iters=7), schedulers.MultiStepLR(optimizer, [2, 4], 0.5)],
        [7],
    ),
    "chained": lambda optimizer, steps: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(optimizer, 0.5, 7), schedulers.ExponentialLR(optimizer, 0.9)]
    ),
    "lambda": lambda optimizer, steps: schedulers.LambdaLR(optimizer, lambda step: np.cos(step / steps)),
    "cyclic": lambda optimizer, steps: schedulers.CyclicLR(optimizer, 0.01, 0.05, 3, mode="triangular2"),
    "restarts": lambda optimizer, steps: schedulers.CosineAnnealingWarmRestarts(optimizer, 3, 2),
    "own": lambda optimizer, steps: Halving(optimizer),
}


class Counting(optim.Optimizer):
    """A user's optimiser, with a count that its `state_dict` leaves out, and state that is no moment."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["rose"] = state.get("rose", True) & (parameter.grad > 0)
                parameter -= self.param_groups[0]["lr"] / self.count * parameter.grad * (1 + state["rose"])


OPTIMIZERS = {
    "own": lambda model: Counting(model.parameters()),
    "sgd": lambda model: optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "nadam": lambda model: optim.NAdam(model.parameters(), 0.01),
    "adagrad": lambda model: optim.Adagrad(model.parameters(), 0.05),
    "adafactor": lambda model: optim.Adafactor(model.parameters()),
    "named": lambda model: optim.RMSprop(model.named_parameters(), lr=torch.tensor(0.01)),
}


def plain_loop(model, optimizer, scheduler=None, after_step=lambda step: None):
    for step, batch in enumerate(list(DataLoader(POINTS, batch_size=5)) * EPOCHS, start=1):
        optimizer.zero_grad()
        (model.losses(batch)["error"] / 5).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        after_step(step)
    return model


class Records(nnet.Callback, list):
    def on_log(self, run, record):
        self.append(record)


def logged(model, name="lr", split="train", validation=None, **settings):
    records = Records()
    model.fit(POINTS, validation, callbacks=[records], **{"epochs": EPOCHS, "step_log_period": 1, **settings})
    return [record[name] for record in records if record["split"] == split]


def trained(model, **settings):
    model.fit(POINTS, **{"epochs": EPOCHS, **settings})
    return model


def resumed(make, folder, stops=(5,), callbacks=list, **settings):
    for max_steps in (*stops, None):
        model = trained(
            make(), callback_path=folder, load_last=True, max_steps=max_steps, callbacks=callbacks(), **settings
        )
    torch.load(nnet.training.checkpointing.run_folder.find_last_checkpoint(folder), weights_only=True)
    return model


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("nnet.training.callbacks.loggers.plot_curves", lambda *_: None)  # half a second each


@pytest.mark.parametrize("name", SCHEDULES)
def test_groups_and_a_scheduler_equal_a_plain_loop_and_resume_bit_for_bit(name, tmp_path, messages):
    plain = Net()
    optimizer = in_groups(plain)
    plain_loop(plain, optimizer, SCHEDULES[name](optimizer, STEPS))
    make = partial(Net, optimizer=in_groups, schedule=SCHEDULES[name])
    whole = trained(make(), accumulated_steps=2)
    assert_same(whole, plain, 1e-6)
    assert torch.equal(whole.unused.weight, Net().unused.weight)  # no gradient, so no weight decay
    assert_same(resumed(make, tmp_path, accumulated_steps=2), whole)
    assert not messages.warnings and "Changed" not in messages.text
    assert "AdamW (a torch optimiser) with 2 groups" in messages.text


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_instance_equals_a_plain_loop_after_the_model_changed_type_and_resumes(name, tmp_path):
    def make():
        model = Net()
        model.optimizer = OPTIMIZERS[name](model)
        model.forward = lambda batch: Net.forward(model, [batch[0].double()])
        return model.double()

    plain = make()
    whole = trained(make())
    assert_same(whole, plain_loop(plain, OPTIMIZERS[name](plain)), 1e-6)
    assert_same(resumed(make, tmp_path), whole)


def test_the_same_objects_can_resume_their_own_run(tmp_path):
    def make():
        model = Net()
        model.optimizer = in_groups(model)
        model.schedule = one_cycle(model.optimizer, STEPS)
        return model

    model = make()
    assert_same(resumed(lambda: model, tmp_path), trained(make()))


def test_our_schedule_scales_each_of_torchs_groups():
    ours = logged(Net(optimizer=nnet.AdamW(lr=0.02), schedule=nnet.WarmupCosine(warmup_epochs=1)))
    mixed = Net(optimizer=in_groups, schedule=nnet.WarmupCosine(warmup_epochs=1))
    assert logged(mixed, "lr_1") == pytest.approx(ours) and len(set(ours)) == STEPS


def test_a_torch_scheduler_drives_our_optimiser_and_keeps_its_ratios(tmp_path):
    def make():
        model = Net(optimizer=nnet.SGD(lr=0.1), schedule=partial(schedulers.StepLR, step_size=4, gamma=0.5))
        model.lr_ratios = {"body": 0.1}
        return model

    plain = Net()
    optimizer = optim.SGD([{"params": plain.body.parameters(), "lr": 0.01}, {"params": plain.head.parameters()}], 0.1)
    whole = trained(make())
    assert_same(whole, plain_loop(plain, optimizer, schedulers.StepLR(optimizer, 4, 0.5)), 1e-6)
    assert_same(resumed(make, tmp_path), whole)


def test_a_class_or_its_partial_gets_the_parameters():
    assert logged(Net(optimizer=partial(optim.SGD, lr=0.25)), epochs=1) == [0.25] * 4


@pytest.mark.parametrize("higher_is_better", [False, True])
def test_reduce_on_plateau_steps_after_each_validation_in_the_metrics_direction(higher_is_better, tmp_path, messages):
    class Worsening(Net):
        main_metric = "score"

        def metrics(self, batch):
            return {"score": (2 - self.progress if higher_is_better else 2 + self.progress, 1)}

    def make():
        model = Worsening(optimizer=in_groups, schedule=partial(schedulers.ReduceLROnPlateau, factor=0.5, patience=1))
        model.higher_is_better = higher_is_better
        return model

    rates = []
    for max_steps in (9, None):
        run = {"callback_path": tmp_path, "load_last": True, "max_steps": max_steps}
        rates += logged(make(), validation=POINTS, epochs=6, **run)
    assert rates == [0.01] * 12 + [0.005] * 8 + [0.0025] * 4
    assert ("mode='max'" in messages.text) == higher_is_better


def test_a_resume_takes_the_configs_new_rate_and_length_and_says_so(tmp_path, messages):
    def make(lr):
        return Net(optimizer=partial(in_groups, lr=lr), schedule=schedulers.CosineAnnealingLR)

    trained(make(0.01), callback_path=tmp_path, max_steps=5)
    rates = logged(make(0.001), callback_path=tmp_path, load_last=True, epochs=5)
    assert rates == pytest.approx([0.0005 * (1 + math.cos(math.pi * step / 20)) for step in range(5, 20)])
    assert "lr of group 0: 0.01 -> 0.001" in messages.text
    with pytest.raises(nnet.UserError, match="same optimiser"):
        trained(Net(optimizer=OPTIMIZERS["sgd"]), callback_path=tmp_path, load_last=True)


@pytest.mark.parametrize("ema", [None, 0.5])
def test_schedule_free_is_evaluated_saved_and_averaged_in_its_eval_mode(ema, tmp_path):
    def schedule_free(model):
        return AdamWScheduleFree(model.parameters(), lr=0.05, warmup_steps=3, weight_decay=0.1)

    plain, average = Net(), Net()
    optimizer = schedule_free(plain)
    optimizer.train()

    def update_average(step):
        twin, its_optimizer = copy.deepcopy((plain, optimizer))
        its_optimizer.eval()
        decay = min(ema or 0, (step - 1) / (step + 8))
        for old, new in zip(average.parameters(), twin.parameters(), strict=True):
            old.data.lerp_(new.data, 1 - decay)

    plain_loop(plain, optimizer, after_step=update_average)
    assert (plain.head.weight - average.head.weight).abs().max() > 1e-3
    optimizer.eval()

    def make():
        return Net(optimizer=schedule_free).set_ema(ema)

    whole = make()
    losses = logged(whole, "loss", "val", POINTS, callback_path=tmp_path / "whole")
    assert_same(whole, plain, 1e-6)
    assert losses[-1] == pytest.approx(average.evaluate(POINTS)["loss"], rel=1e-5)
    assert Net().load(tmp_path / "whole").evaluate(POINTS)["loss"] == min(losses)
    assert_same(resumed(make, tmp_path / "parts", stops=(3, 8)), whole)  # which never validates


def test_sparse_gradients_work():
    class Lookup(Net):
        def __init__(self, **training):
            nnet.Model.__init__(self, **training)
            self.table = nn.Embedding.from_pretrained(X.clone(), freeze=False, sparse=True)

        def forward(self, batch):
            return self.table((batch[0][:, 0].abs() * 7).long()).sum(dim=1)

    for kind in (optim.SparseAdam, optim.SGD):
        plain = Lookup()
        plain_loop(plain, kind(plain.parameters(), lr=0.05))
        assert_same(trained(Lookup(optimizer=partial(kind, lr=0.05))), plain, 1e-6)


class Sharp(optim.SGD):
    def step(self, closure=None):
        assert closure is not None, "this needs a closure"


def foreign():
    return optim.SGD(nn.Linear(1, 1).parameters())


@pytest.mark.parametrize(
    ("training", "words"),
    [
        ({"optimizer": optim.LBFGS}, "LBFGS needs a closure"),
        ({"optimizer": Sharp}, "Sharp needs a closure"),
        ({"optimizer": "adam"}, "optimizer is a str"),
        ({"optimizer": nnet.AdamW}, "the class AdamW"),
        ({"optimizer": lambda parameters: optim.SGD(parameters)}, "called with the model"),
        ({"optimizer": lambda model: None}, "returned a NoneType"),
        ({"optimizer": foreign()}, "not parameters of the model"),
        ({"optimizer": nnet.SGD(), "schedule": schedulers.StepLR(foreign(), 1)}, "belongs to another optimiser"),
        ({"schedule": {"scheduler": None, "interval": "epoch"}}, "schedule is a dict"),
        ({"schedule": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, total_steps=3)}, "the run has 12"),
        ({"schedule": schedulers.ReduceLROnPlateau}, "Give an evaluation_dataset"),
    ],
)
def test_what_cannot_work_is_refused_by_name(training, words):
    with pytest.raises(nnet.UserError, match=words):
        trained(Net(**training))


def test_a_cosine_laid_out_in_epochs_is_named(messages):
    trained(Net(schedule=lambda optimizer: schedulers.CosineAnnealingLR(optimizer, EPOCHS)))
    assert "not each epoch" in messages.warnings[0]


def test_parameters_that_no_group_holds_are_named_and_stay(messages):
    model = Net()
    model.optimizer = optim.SGD([*model.head.parameters(), *model.unused.parameters()], 0.1)
    trained(model)
    assert torch.equal(model.body.weight, Net().body.weight) and not torch.equal(model.head.weight, Net().head.weight)
    assert len(messages.warnings) == 1 and "holds body.weight, body.bias" in messages.warnings[0]


class Growing(Net):
    """Gains a parameter in `prepare`, and replaces its head after step 6."""

    def prepare(self, dataset):
        self.shift = nn.Parameter(torch.zeros(()))

    def take_shapes(self, weights):
        self.prepare(None)

    def before_step(self):
        if self.progress == 0.5:
            self.head.weight = nn.Parameter(self.head.weight.detach().clone())
        return self.progress == 0.5

    def forward(self, batch):
        return super().forward(batch) + self.shift


@pytest.mark.parametrize("as_instance", [False, True])
def test_parameters_that_the_model_gains_or_replaces_are_trained(as_instance, tmp_path):
    def make():
        model = Growing(schedule=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9))
        model.optimizer = optim.Adam(model.parameters(), 0.05) if as_instance else partial(optim.Adam, lr=0.05)
        return model

    plain = Growing()
    plain.prepare(None)
    optimizer = optim.Adam(plain.parameters(), 0.05)
    whole = trained(make())
    assert_same(whole, plain_loop(plain, optimizer, schedulers.ExponentialLR(optimizer, 0.9)), 1e-6)
    assert_same(resumed(make, tmp_path, stops=(4, 8)), whole)


def freeze_in_turns(model, step):
    """The body is released after step 2, frozen after step 6 and released after step 9."""
    if step in (2, 6, 9):
        model.body.requires_grad_(step != 6)


class Turns(nnet.Callback):
    def after_step(self, run):
        freeze_in_turns(run.model, run.step)


def only_trainable(model):
    return optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.05, weight_decay=0)


@pytest.mark.parametrize("kind", ["ours", "function", "instance"])
def test_freezing_and_releasing_equal_a_plain_loop_and_resume(kind, tmp_path):
    def make():
        model = Net(optimizer=nnet.AdamW(lr=0.05), schedule=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9))
        model.body.requires_grad_(False)
        if kind != "ours":
            model.optimizer = only_trainable if kind == "function" else only_trainable(model)
        return model.set_ema(0.8)

    plain = make()
    optimizer = optim.AdamW(plain.parameters(), 0.05, weight_decay=0)
    plain_loop(plain, optimizer, schedulers.ExponentialLR(optimizer, 0.9), partial(freeze_in_turns, plain))
    whole = trained(make(), callbacks=[Turns()])
    assert_same(whole, plain, 1e-6)
    parts = resumed(make, tmp_path, stops=(2, 4, 7), callbacks=lambda: [Turns()])
    assert_same(parts, whole)
    torch.testing.assert_close(parts.ema.weights, whole.ema.weights, rtol=0, atol=0)


@pytest.mark.parametrize("as_instance", [False, True])
def test_a_group_and_a_rate_that_a_callback_sets_are_kept(as_instance, tmp_path):
    def change(model, optimizer, step):
        if step == 3:
            optimizer.param_groups[0]["lr"] = 0.02
            optimizer.add_param_group({"params": list(model.body.requires_grad_().parameters()), "lr": 0.003})

    class FineTuning(nnet.Callback):
        def after_step(self, run):
            change(run.model, run.optimizer, run.step)

    def make():
        model = Net()
        model.body.requires_grad_(False)
        model.optimizer = only_trainable(model) if as_instance else only_trainable
        return model

    plain = make()
    optimizer = only_trainable(plain)
    whole = trained(make(), callbacks=[FineTuning()])
    assert_same(whole, plain_loop(plain, optimizer, after_step=partial(change, plain, optimizer)), 1e-6)
    assert_same(resumed(make, tmp_path, stops=(3, 6), callbacks=lambda: [FineTuning()]), whole)


class Tally(nnet.Callback):
    def __init__(self, unit):
        self.unit = unit
        self.state = {
            "total": torch.zeros(()),
            "array": np.zeros(2),
            "recent": collections.deque(maxlen=3),
            "seen": set(),
            "by_epoch": collections.defaultdict(list),
        }

    def after_step(self, run):
        self.state["total"] += self.unit
        self.state["array"] += run.step
        self.state["recent"].append(run.step)
        self.state["seen"].add(run.step)
        self.state["by_epoch"][run.epoch].append(np.float32(run.step))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_each_callbacks_state_is_saved_and_restored(tmp_path):
    made = []
    resumed(Net, tmp_path, callbacks=lambda: made.extend([Tally(1), Tally(10)]) or made[-2:])
    whole = [Tally(1), Tally(10)]
    trained(Net(), callbacks=whole)
    assert [repr(each.state) for each in made[-2:]] == [repr(each.state) for each in whole]
    assert whole[1].state["total"] == 10 * STEPS


def test_state_that_a_checkpoint_cannot_hold_and_lightnings_hooks_are_named(tmp_path, messages):
    class Odd(Tally):
        def on_train_epoch_end(self, *_):
            pass

    def callbacks():
        callback = Odd(1)
        callback.state["thing"] = object()
        return [callback]

    resumed(Net, tmp_path, callbacks=callbacks)
    assert "Odd.state_dict()['thing'] is a object" in messages.text
    assert "does not call Odd.on_train_epoch_end" in messages.text
