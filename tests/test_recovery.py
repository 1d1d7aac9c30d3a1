"""Distillation and gradual pruning."""

import copy
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import secateur
import torch
import torch.nn.functional as F
from hard_cases import CASES
from secateur import Recovery
from secateur.compiler.cut import Cut
from secateur.compiler.execute.distill import soft_loss
from secateur.compiler.execute.matching import weighted_error
from secateur.compiler.execute.student import Student
from secateur.compiler.execute.views import augmented
from secateur.compiler.samples import Data, Demand
from support import FRONT_ENDS, Formula, assert_same, export, halve, mlp, run, through
from torch import nn


def teacher():
    model = mlp(8, 48, 48, 5)
    for parameter in model.parameters():
        parameter.data *= 3
    return model


def error(student, original):
    """KL on fresh samples, of which an export takes one at a time."""
    x = torch.randn(60, 8, generator=torch.Generator().manual_seed(5))
    guess, target = (
        torch.tensor(np.concatenate([run(m, row[None])[0] for row in x])).log_softmax(1)
        for m in (student, original)
    )
    return float(F.kl_div(guess, target, reduction="batchmean", log_target=True))


FAST = {"steps": 120, "learning_rate": 0.03, "batch_size": 32}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_recovery_wins_back_what_pruning_lost_and_replays(front_end):
    model, data = teacher(), torch.randn(1000, 8)
    source = through(front_end, model, (data[:1],))
    plain, recovered = (
        halve(source, data=data, ratio=0.7, recover=r) for r in (None, Recovery(**FAST))
    )
    assert error(recovered.model, model) < 0.6 * error(plain.model, model)
    assert recovered.report.quality.divergence < plain.report.quality.divergence
    assert error(secateur.apply(recovered.plan, source).model, recovered.model) == 0


def test_a_later_recovery_selects_on_samples_that_the_compile_was_not_fitted_to():
    x = torch.randn(1000, 8)
    compiled, recovered = (
        Data(x, None, 0, Demand(trains=own)).collect({"x": x[:1].numpy()}) for own in (False, True)
    )
    fitted, selecting = (
        {i["x"].tobytes() for i in items} for items in (compiled.fit, recovered.held_back)
    )
    assert len(fitted & selecting) < 0.1 * len(selecting)


def test_it_never_returns_something_worse():
    model, data = teacher(), torch.randn(200, 8)
    plain, wrecked = (
        halve(model, data=data, recover=r) for r in (None, Recovery(6, learning_rate=30))
    )
    assert wrecked.report.recovery.best_step == 0 and wrecked.plan.digest() == plain.plan.digest()


def test_any_student_learns_from_an_ensemble_and_no_model_changes():
    first, second, student = teacher(), teacher(), mlp(8, 32, 5)
    before = [p.clone() for m in (first, student) for p in m.parameters()]
    onnx_teacher = export(second, (torch.ones(1, 8),))
    result = secateur.recover(
        student, [first, onnx_teacher], torch.randn(1000, 8), **FAST | {"learning_rate": 0.1}
    )
    mean = Formula(lambda m, x: (m.a(x) + m.b(x)) / 2, a=first, b=second)
    assert error(result.model, mean) < 0.5 * min(error(student, mean), error(result.model, first))
    assert all(map(torch.equal, before, (p for m in (first, student) for p in m.parameters())))


def test_a_student_with_other_outputs_is_refused():
    with pytest.raises(secateur.InputError, match="the teacher's outputs have shapes"):
        secateur.recover(mlp(8, 4), teacher(), torch.randn(20, 8))


def test_a_teachers_inputs_are_matched_by_name():
    class Two(nn.Sequential):
        def forward(self, a, b):
            return self[0](a - 2 * b)

    student, data = (
        export(Two(teacher()), (torch.ones(1, 8), torch.zeros(1, 8))),
        torch.randn(2, 20, 8),
    )
    other = copy.deepcopy(student)
    other.graph.input.reverse()
    report = secateur.recover(
        student, other, dict(zip(["x0", "x1"], data, strict=True)), steps=1
    ).report
    assert report.recovery.divergence_before == pytest.approx(0, abs=1e-9)


def test_the_soft_loss_has_the_t_squared_factor_a_batch_mean_and_a_cap():
    student, one, two = torch.randn(3, 6, 4).double() * 3
    p, q = ((one / 3).softmax(1) + (two / 3).softmax(1)) / 2, (student / 3).softmax(1)
    assert soft_loss(student, [one, two], 3, None) == pytest.approx(
        9 * (p * (p / q).log()).sum() / 6
    )
    sure, capped = torch.tensor([[99.0, 0, 0, 0]]), torch.tensor([[0.7, 0.1, 0.1, 0.1]])
    assert soft_loss(capped.log(), [sure], 1, 0.7) == pytest.approx(0, abs=1e-6)


def test_labels_pull_the_student_away_from_a_teacher_that_is_wrong():
    model, x = teacher(), torch.randn(2000, 8)
    labels = torch.tensor(run(model, x)[0].argmax(1)).masked_fill(x[:, 0] > 0.8, 4)
    labels[::50] = -1
    errors = [
        secateur.recover(
            mlp(8, 48, 5), model, [(x, labels)], alpha=alpha, **FAST | {"learning_rate": 0.1}
        ).report.recovery.teacher_errors
        for alpha in (0, 0.9)
    ]
    assert errors[1].right_after > 2 * errors[0].right_after and errors[0].copied > errors[1].copied


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
@pytest.mark.parametrize("name", ["class_token", "concat_plus_conv", "fused_qkv"])
@pytest.mark.parametrize("by_plan", [True, False], ids=["kept indices", "projection"])
def test_inner_matching_trains_and_is_zero_for_the_teacher_itself(name, by_plan, front_end):
    model, (x,) = CASES[name].build()
    source, data = through(front_end, model, (x,)), torch.randn(24 * len(x), *x.shape[1:])
    pruned = halve(source, x)
    result = secateur.recover(
        pruned if by_plan else pruned.model, source, data, x, steps=12, attention=1
    )
    assert result.report.recovery.divergence_after < result.report.recovery.divergence_before
    analysis, other = secateur.analyze(source, x), secateur.analyze(source, x)
    itself = Student(
        Cut(analysis),
        {},
        [analysis if by_plan else other],
        Recovery(attention=1),
    )
    assert itself([x[None]], None).item() == pytest.approx(0, abs=1e-5)


def test_fused_attention_is_matched_at_any_length():
    model, data = (
        nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(),
        torch.randn(32, 12, 32),
    )
    result = halve(model, data[:1], data=data, recover=Recovery(12, attention=1))
    assert result.report.recovery.best_step > 0


def test_teacher_and_student_see_the_same_view():
    def shifted(batch):
        return {name: tensor + torch.randn(tensor.shape) for name, tensor in batch.items()}

    model = teacher()
    result = secateur.recover(model, model, torch.randn(40, 8), steps=6, augment=shifted)
    assert result.report.recovery.divergence_after == pytest.approx(0, abs=1e-6)


def test_views_are_shifted_and_flipped_by_whole_pixels():
    ramp = torch.arange(50.0).expand(64, 3, 50, 50)
    views = augmented({"x": ramp})["x"][:, 0, 0]
    steps = views[:, 5:45].diff()
    assert set(steps.mean(1).tolist()) == {1, -1} and (steps.abs() == 1).all()
    assert set((views[:, 24:26].mean(1) - 24.5).tolist()) == set(range(-4, 5))


def test_features_count_as_far_as_the_outputs_depend_on_them():
    teacher, gradient = torch.randn(4, 6, 10), torch.zeros(4, 6, 10)
    gradient[:, 0, 3] = 1

    def error_at(row, channel):
        student = teacher.clone()
        student[:, row, channel] += 1
        return float(weighted_error(student, teacher, gradient))

    assert error_at(0, 3) > 3 * error_at(0, 4) > 0.1
    assert error_at(1, 3) == pytest.approx(0, abs=1e-7)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    model, student, data, calls = teacher(), mlp(8, 16, 5), torch.randn(200, 8), []

    def killed_once(batch):
        calls.append(1)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return batch

    options = {"steps": 30, "learning_rate": 0.05, "augment": killed_once}
    with pytest.raises(KeyboardInterrupt):
        secateur.recover(student, model, data, checkpoints=tmp_path, **options)
    resumed = secateur.recover(student, model, data, checkpoints=tmp_path, **options)
    assert len(calls) == 20 + 15
    assert resumed.plan.digest() == secateur.recover(student, model, data, **options).plan.digest()


def test_gradual_recovery_ends_in_the_same_shapes():
    model, data = teacher(), torch.randn(1000, 8)
    plain, gradual = (
        halve(model, data=data, ratio=0.7, recover=r)
        for r in (None, Recovery(gradual=True, **FAST))
    )
    assert gradual.report.widths == plain.report.widths
    assert error(gradual.model, model) < error(plain.model, model)


def test_gradual_pruning_in_ones_own_loop():
    model, x = mlp(8, 40, 5), torch.randn(64, 8)
    pruning, optimizer = (
        secateur.GradualPruning(model, x, ratio=0.8, steps=10),
        torch.optim.Adam(model.parameters()),
    )
    dead = []
    for _ in range(12):
        F.mse_loss(model(x), x[:, :5]).backward()
        optimizer.step()
        pruning.step()
        dead.append(int((model[2].weight == 0).all(0).sum()))
    assert dead == [int(32 * (1 - (1 - min(step / 10, 1)) ** 3)) for step in range(1, 13)]
    small = pruning.finish().model
    assert isinstance(small, nn.Sequential) and small[0].out_features == 8
    assert_same(run(small, x), run(model, x))


def test_two_processes_under_torchrun(tmp_path):
    model, student, x = teacher(), mlp(8, 32, 5), torch.ones(1, 8)
    onnx.save(export(model, (x,)), tmp_path / "teacher.onnx")
    onnx.save(export(student, (x,)), tmp_path / "student.onnx")
    np.save(tmp_path / "data.npy", torch.randn(400, 8).numpy())
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    line = "-m secateur recover student.onnx teacher.onnx -o out.onnx --data data.npy --json"
    line += " --steps 60 --learning-rate 0.1"
    printed = subprocess.check_output(
        [sys.executable, *launch.split(), *line.split()], cwd=tmp_path
    )
    assert json.loads(printed)["recovery"]["best_step"] > 0
    assert error(onnx.load(tmp_path / "out.onnx"), model) < 0.6 * error(student, model)
    assert not (tmp_path / "out.recovery").exists()
