"""The loop through `Model.fit`, against plain PyTorch and hand calculations."""

import math

import pytest
import torch

import nnet


class Line(nnet.Model):
    def __init__(self, **training):
        super().__init__(**training)
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, batch):
        return self.layer(batch["x"])[:, 0]

    def counts(self, batch):
        return {"error": batch["known"].sum()}

    def losses(self, batch):
        return {"error": ((self(batch) - batch["x"].sum(dim=1)).square() * batch["known"]).sum()}


class Points(list):
    batch_size, shuffle = 5, False

    def __init__(self, size=10):
        x = torch.randn(size, 2, generator=torch.Generator().manual_seed(0))
        super().__init__({"x": row, "known": float(number % 3 > 0)} for number, row in enumerate(x))


class Recorder(nnet.Callback):
    def __init__(self):
        self.records, self.weights = [], []

    def after_step(self, run):
        self.weights.append(run.model.layer.weight.detach().clone())

    def on_log(self, run, record):
        self.records.append(record)


def record(model, validation=None, **settings):
    recorder = Recorder()
    model.fit(Points(), validation, callbacks=[recorder], step_log_period=1, **settings)
    return recorder


def rates(schedule, validation=None, epochs=4):
    recorder = record(Line(optimizer=nnet.AdamW(lr=1e-20), schedule=schedule), validation, epochs=epochs)
    return pytest.approx([each["lr"] * 1e20 for each in recorder.records if each["split"] == "train"])


@pytest.mark.parametrize("accumulated_steps", [1, 3, 7])
def test_fit_is_adamw_on_the_mean_loss_with_clipping_and_no_decay_of_biases(accumulated_steps):
    model, plain = Line(optimizer=nnet.AdamW(lr=0.1, weight_decay=0.5), clip_norm=2.0), Line()
    plain.load_state_dict(model.state_dict())
    groups = [{"params": [plain.layer.weight]}, {"params": [plain.layer.bias], "weight_decay": 0}]
    optimizer, losses, norms = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.5), [], []
    for batch in list(torch.utils.data.DataLoader(Points(), batch_size=5)) * 4:
        optimizer.zero_grad()
        loss = plain.losses(batch)["error"] / batch["known"].sum()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 2.0))
        optimizer.step()
        losses.append(loss.item())
    recorder = record(model, epochs=4, accumulated_steps=accumulated_steps)
    assert min(norms) < 2.0 < max(norms)
    assert [each["loss"] for each in recorder.records] == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_muon_follows_torchs_on_matrices_and_is_adamw_elsewhere(shape):
    ours, theirs = ([torch.nn.Parameter(torch.ones(size)) for size in (shape, shape, (8,))] for _ in range(2))
    optimizers = [
        nnet.Muon(lr=0.1, weight_decay=0.3).build(zip("abcdef", ours, strict=False), {}),
        torch.optim.Muon(theirs[:2], lr=0.1, weight_decay=0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], lr=0.1, weight_decay=0, betas=(0.9, 0.99)),
    ]
    for _ in range(4):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=0, atol=5e-3)  # torch's rounds to bfloat16
    torch.testing.assert_close(ours[2], theirs[2])


def test_muon_steps_a_stack_of_matrices_as_it_steps_each():
    stack, separate = (
        torch.nn.Parameter(torch.ones(3, 8, 12)),
        [torch.nn.Parameter(torch.ones(8, 12)) for _ in range(3)],
    )
    stack.grad = torch.randn_like(stack)
    for matrix, gradient in zip(separate, stack.grad, strict=True):
        matrix.grad = gradient.clone()
    nnet.Muon(lr=0.1).build(zip("abcdef", [stack, *separate], strict=False), {}).step()
    torch.testing.assert_close(stack, torch.stack(separate))


def test_the_average_warms_up_and_is_used_without_disturbing_the_raw_weights():
    model = Line(optimizer=nnet.AdamW(lr=0.1)).set_ema(0.5)
    weights = record(model, Points(), epochs=8).weights
    average = weights[0]
    for updates, weight in enumerate(weights[1:], start=1):
        decay = min(0.5, updates / (updates + 9))
        average = decay * average + (1 - decay) * weight
    origin, *units = (
        row["output"] for row in model.predict([{"x": x} for x in torch.tensor([[0.0, 0], [1, 0], [0, 1]])])
    )
    torch.testing.assert_close(torch.tensor([units]) - origin, average)
    assert (model.layer.weight == weights[-1]).all()


def test_schedules_warm_up_and_then_decay():
    warmup = {"warmup_epochs": 1, "warmup_factor": 0.2}
    cosine = [0.01 + 0.495 * (1 + math.cos(math.pi * step / 8)) for step in range(2, 8)]
    assert rates(nnet.WarmupCosine(**warmup)) == [0.2, 0.6, *cosine]
    assert rates(nnet.WarmupLinear(**warmup)) == [0.2, 0.6, *(left / 6 for left in range(6, 0, -1))]
    assert rates(nnet.WarmupLinear(), epochs=50) == [0.2, 0.6, *(left / 98 for left in range(98, 0, -1))]
    assert rates(nnet.WarmupSteps(milestones=[2, 3.5], **warmup)) == [0.2, 0.6, 1, 1, 0.1, 0.1, 0.1, 0.01]
    assert rates(nnet.WarmupExponential(decay=0.25, **warmup)) == [0.2, 0.6, *(0.5**step for step in range(6))]


def test_a_plateau_halves_the_rate_when_patience_runs_out():
    assert rates(nnet.Plateau(patience=1), Points(), epochs=6) == [1] * 6 + [0.5] * 4 + [0.25] * 2


def test_a_plateau_resumes_with_its_patience(tmp_path):
    for max_steps in (5, None):
        model = Line(optimizer=nnet.AdamW(lr=1e-20), schedule=nnet.Plateau(patience=1))
        recorder = record(model, Points(), epochs=4, max_steps=max_steps, callback_path=tmp_path, load_last=True)
    assert [each["lr"] for each in recorder.records if "lr" in each] == [1e-20, 0.5e-20, 0.5e-20]


def test_steps_per_epoch_cuts_one_stream_of_batches_into_other_epochs():
    runs = []
    for settings in ({"epochs": 3}, {"epochs": 2, "steps_per_epoch": 3}):
        torch.manual_seed(0)
        runs.append(record(Line(), **settings).records)
    assert [each["epoch"] for each in runs[1]] == [1, 1, 1, 2, 2, 2]
    assert [each["loss"] for each in runs[0]] == [each["loss"] for each in runs[1]]


def test_evaluation_divides_once_by_the_models_counts():
    model, points = Line(), Points(7)
    batch = torch.utils.data.default_collate(points)
    expected = (model.losses(batch)["error"] / batch["known"].sum()).item()
    assert model.evaluate(points) == {"samples": 7, "loss": pytest.approx(expected)}


def test_a_diverged_run_stops_and_saves_no_bad_weights(tmp_path):
    class Poison(nnet.Callback):
        def after_step(self, run):
            if run.step == 4:
                run.model.layer.weight.data.fill_(math.nan)

    with pytest.raises(nnet.UserError, match="not finite at step 4"):
        Line().fit(Points(), epochs=5, callbacks=[Poison()], callback_path=tmp_path)
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["checkpoints_epoch_1_step_2.ckpt"]


def test_a_model_whose_samples_interact_is_never_accumulated():
    model = Line()
    model.samples_interact = True
    with pytest.raises(nnet.UserError, match="samples interact"):
        model.fit(Points(), accumulated_steps=2)


def test_a_loss_that_is_not_a_dict_of_sums_is_explained():
    model = Line()
    model.losses = lambda batch: {"error": model(batch)}
    with pytest.raises(nnet.UserError, match="dict of single numbers"):
        model.fit(Points())


def test_a_users_own_model_is_really_compiled():
    model, seen = Line(), []
    model.layer.register_forward_hook(lambda *_: seen.append(torch.compiler.is_compiling()))
    torch.manual_seed(0)
    eager = Line()
    eager.load_state_dict(model.state_dict())
    losses = [
        [each["loss"] for each in record(*run, compile=choice).records]
        for *run, choice in [(model, "on"), (eager, "off")]
    ]
    assert seen == [True, True] and losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_fit_and_evaluate_leave_the_callers_random_numbers_alone():
    model, state = Line(), torch.get_rng_state()
    model.fit(Points())
    model.evaluate(Points())
    assert (torch.get_rng_state() == state).all()


def test_a_new_run_from_trained_weights_warms_its_average_up_again():
    model = Line().set_ema(0.99)
    model.fit(Points(), epochs=5)
    model.fit(Points(), max_steps=1)
    assert model.evaluate(Points()) == model.set_ema(None).evaluate(Points())


def test_other_numpy_samples_are_other_training_data(tmp_path):
    def points(shift):
        return [{"x": point["x"].numpy() + shift, "known": 1.0} for point in Points()]

    Line().fit(points(0), callback_path=tmp_path, max_steps=1)
    with pytest.raises(nnet.UserError, match="other training data"):
        Line().fit(points(1), callback_path=tmp_path, load_last=True)


def test_a_resume_does_not_prepare_again(tmp_path):
    prepared = []
    for max_steps in (1, 2):
        model = Line()
        model.prepare = lambda dataset, start=max_steps: prepared.append(start)
        model.fit(Points(), callback_path=tmp_path, load_last=True, max_steps=max_steps)
    assert prepared == [1]


def test_sums_over_several_threads_repeat_bit_for_bit():
    deterministic = []

    class Lookup(Line):
        def forward(self, batch):
            looked_up = self.layer.weight[0][torch.randint(2, (100_000,))]
            looked_up.register_hook(lambda _: deterministic.append(torch.are_deterministic_algorithms_enabled()))
            return super().forward(batch) * (looked_up * torch.rand(len(looked_up))).mean()

    gradients = set()
    torch.set_num_threads(2)
    try:
        for _ in range(5):
            torch.manual_seed(0)
            model = Lookup()
            model.fit(Points())
            gradients.add(tuple(model.layer.weight.grad[0].tolist()))
    finally:
        torch.set_num_threads(1)
    assert len(gradients) == 1 and not torch.are_deterministic_algorithms_enabled()
    # Threads may keep the same order by luck, so each of the ten backward passes must also have ruled out any other.
    assert deterministic == [True] * 10


def test_summary_counts_the_parameters():
    assert Line().summary().splitlines()[-1].split() == ["total", "3"]
