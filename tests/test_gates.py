"""Quality gates, candidates and int8."""

import json
import stat

import numpy as np
import onnx
import pytest
import secateur
import torch
import transformers
from formulaic import Formulaic
from hard_cases import Unit
from secateur.compiler.figures import labels_fit
from secateur.passes.scoring import Scorer
from support import Formula, Positional, assert_same, mlp, randomised, run, through, weight_count
from torch import nn


class Ring(nn.Module):
    """Class 1 is whatever lies far out along any of 24 directions, each with its own channel."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(32, 32), nn.Linear(32, 2)
        self.hidden.weight.data, self.hidden.bias.data = torch.eye(32), torch.full((32,), -2.0)
        self.head.weight.data = torch.stack([torch.zeros(32), 8.0 * (torch.arange(32) < 24)])
        self.head.bias.data = torch.tensor([2.0, 0])

    def forward(self, x):
        return self.head(self.hidden(x).relu())


def ring(count):
    labels, x = (torch.rand(count) < 0.1).long(), 0.3 * torch.randn(count, 32)
    x[torch.arange(count), torch.randint(24, (count,))] += 3.5 * labels
    return x, labels


def recall(model, x, labels):
    return (run(model, x)[0].argmax(1)[labels == 1] == 1).mean()


@pytest.mark.usefixtures("stopped_clock")
@pytest.mark.parametrize("goal", [{"ratio": 0.75, "align": 1}, {"max_drop": 9}], ids=str)
def test_a_recall_gate_makes_the_compile_back_off(goal):
    model, data, test = Ring().eval(), [ring(2400)], ring(4000)
    options = {"data": data, "target": Formulaic(tile=4), **goal}
    ungated, gated = (secateur.compile(model, min_recall=own, **options) for own in ({}, {1: 0.9}))
    assert recall(ungated.model, *test) < 0.7 and recall(gated.model, *test) > 0.85
    assert weight_count(ungated.model) < weight_count(gated.model) < weight_count(model)
    assert any(candidate.manifest.broken for candidate in gated.candidates)


@pytest.mark.usefixtures("stopped_clock")
def test_a_drop_alone_finds_the_fastest_model_within_it_and_tests_it_apart():
    model, test = Ring().eval(), ring(3000)
    result = secateur.compile(
        model, data=[ring(2400)], test_data=[test], max_drop=4, target=Formulaic(tile=4)
    )
    passing = [c.manifest.speedup for c in result.candidates if not c.manifest.broken]
    assert result.report.speedup == max(passing) > 1.4 and len(passing) < len(result.candidates)
    lost = 100 * np.subtract(
        *((run(m, test[0])[0].argmax(1) == test[1].numpy()) * 1.0 for m in (model, result.model))
    )
    drop, margin = result.report.acceptance.test["drop"], 1.96 * lost.std(ddof=1) / len(lost) ** 0.5
    assert (drop.value, *drop.interval) == pytest.approx(
        lost.mean() + np.array([0, -margin, margin]), rel=1e-3
    )
    assert result.report.acceptance.selection["drop"].value <= 4


@pytest.mark.usefixtures("stopped_clock")
def test_a_speed_goal_that_breaks_a_gate_is_refused_with_the_nearest_candidates():
    with pytest.raises(secateur.GateError, match=r"(?s)passes the gates.*drop is") as refusal:
        secateur.compile(
            Ring().eval(), data=[ring(2400)], speedup=3.5, max_drop=3, target=Formulaic(tile=4)
        )
    assert refusal.value.exit_status == 1 and len(refusal.value.candidates) > 1


def test_a_gate_that_the_original_breaks_or_that_nothing_measures_is_refused():
    x, labels = ring(400)
    with pytest.raises(secateur.GateError, match="the original model does not pass"):
        secateur.compile(Ring(), data=[(x, labels)], ratio=0.5, at_least={"accuracy": 1.1})
    with pytest.raises(secateur.InputError, match="needs labelled samples"):
        secateur.compile(Ring(), data=x, ratio=0.5, min_recall={1: 0.5})


def test_any_callback_is_a_gate():
    def evaluate(model):
        return {"width": model[0].out_features}

    options = {"ratio": 0.9, "align": 1, "measure": False, "evaluate": evaluate}
    result = secateur.compile(
        mlp(8, 100, 3), data=torch.randn(64, 8), at_least={"width": 60}, **options
    )
    assert 60 <= result.model[0].out_features <= 64


def test_labels_of_another_task_do_not_let_everything_pass():
    x, labels = ring(800)
    options = {"ratio": 0.75, "align": 1, "measure": False, "max_drop": 1}
    report = secateur.compile(Ring().eval(), data=[(x, 1 - labels)], **options).report
    assert "were not used" in " ".join(report.notes) and report.widths[0].after >= 20


@pytest.mark.usefixtures("stopped_clock")
def test_candidates_are_read_only_and_the_same_compile_gives_the_same_plan(tmp_path):
    model, data = Ring().eval(), [ring(800)]
    first, second = (
        secateur.compile(model, data=data, speedup=1.2, max_drop=5, target=Formulaic(drift=drift))
        for drift in ([], [1, 0.9])
    )
    assert first.plan.digest() == second.plan.digest()
    folder = first.chosen.save(tmp_path)
    assert not any(path.stat().st_mode & stat.S_IWUSR for path in folder.iterdir())
    loaded, x = secateur.Candidate.load(folder), data[0][0][:9]
    assert (
        loaded.manifest == first.chosen.manifest
        and loaded.manifest.versions["torch"] in torch.__version__
    )
    assert_same(run(secateur.apply(loaded.plan, model).model, x), run(first.model, x), 0)
    plan = json.loads((folder / "plan.json").read_text())
    (folder / "plan.json").unlink()
    (folder / "plan.json").write_text(json.dumps(plan | {"edits": []}))
    with pytest.raises(secateur.InputError, match="not the one"):
        secateur.Candidate.load(folder)


def drop_of(model, other, items):
    graph = secateur.analyze(model, items[:1]).graph
    feeds = [{graph.inputs[0].name: row[None].numpy()} for row in items]
    scorer = Scorer(graph, lambda item: run(model, *item.values()), feeds)
    return scorer.figures(lambda item: run(other, *item.values()))["drop"].value


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()), (8,)),
        (lambda: nn.Conv2d(3, 4, 1), (3, 5, 5)),
    ],
    ids=["one number", "a map"],
)
def test_other_outputs_drop_by_the_variance_that_is_no_longer_explained(build, shape):
    model, other, x = build(), build(), torch.randn(50, *shape)
    (before,), (after,) = run(model, x), run(other, x)
    expected = 100 * np.square(before - after).sum() / np.square(before - before.mean(0)).sum()
    assert (
        drop_of(model, other, x) == pytest.approx(expected, rel=1e-3)
        and drop_of(model, model, x) == 0
    )


def test_the_worst_of_several_outputs_counts():
    first, x = nn.Linear(8, 3), torch.randn(50, 8)
    model, other = (
        Formula(lambda m, x: (m.a(x), m.b(x)), a=first, b=nn.Linear(8, 3)) for _ in range(2)
    )
    differs = run(model, x)[1].argmax(1) != run(other, x)[1].argmax(1)
    assert drop_of(model, other, x) == pytest.approx(100 * differs.mean())


def test_labels_with_two_classes_exchanged_do_not_fit():
    predicted = np.arange(500) % 5
    assert labels_fit(predicted, np.where(np.arange(500) < 9, -1, predicted), 5)
    assert not labels_fit(predicted, np.array([0, 1, 2, 4, 3])[predicted], 5)


def test_a_gate_that_could_pass_by_accident_is_refused():
    with pytest.raises(secateur.InputError, match="needs 10 samples of class 1"):
        secateur.compile(Ring(), data=[ring(60)], ratio=0.5, min_recall={1: 0.9})
    with pytest.raises(secateur.InputError, match="another gate bounds"):
        secateur.compile(
            Ring(), data=[ring(60)], max_drop=1, evaluate=lambda _: {"drop": 0}, at_most={"drop": 1}
        )


def test_a_language_model_is_judged_by_perplexity():
    config = transformers.GPT2Config(vocab_size=40, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    model, ids = (
        transformers.GPT2LMHeadModel(config),
        (torch.arange(12) + torch.arange(8)[:, None] * 3) % 40,
    )
    other, optimizer = (
        Positional(transformers.GPT2LMHeadModel(config), ["input_ids"]),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(20):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    graph = secateur.analyze(trained := Positional(model, ["input_ids"]), ids[:1]).graph
    items = [{graph.inputs[0].name: row[None].numpy()} for row in ids]
    scorer = Scorer(graph, lambda item: run(trained, *item.values()), items)
    figures = scorer.figures(lambda item: run(other, *item.values()))
    before, after = (m(ids, labels=ids).loss.exp().item() for m in (model, other.model))
    assert figures["perplexity"].value == pytest.approx(after, rel=1e-4)
    assert figures["drop"].value == pytest.approx(100 * (after / before - 1), rel=1e-4)


def convolutions():
    layers = [
        Unit(3, 32, 3),
        Unit(32, 64, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    ]
    return randomised(nn.Sequential(*layers))


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
def test_int8_comes_last_is_gated_and_replays(front_end, tmp_path, caplog):
    model, data = convolutions(), torch.randn(48, 3, 8, 8)
    source = through(front_end, model, (data[:1],))
    result = secateur.compile(
        source, data=data, ratio=0.25, quantize="int8", at_least={"cosine": 0.9}
    )
    result.save(tmp_path / "a.onnx")
    weights = [t for t in onnx.load(tmp_path / "a.onnx").graph.initializer if len(t.dims) > 1]
    assert {t.data_type for t in weights} == {onnx.TensorProto.INT8} and len(weights) == 3
    assert_same(run(tmp_path / "a.onnx", data[:1]), run(model, data[:1]), 0.1)
    assert np.prod(list(result.report.levers.values())) == pytest.approx(result.report.speedup)
    assert (tmp_path / "a.manifest.json").exists()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    secateur.apply(tmp_path / "a.plan.json", source).save(tmp_path / "b.onnx")
    assert_same(run(tmp_path / "b.onnx", data[:1]), run(tmp_path / "a.onnx", data[:1]), 0)


def test_under_int8_the_goal_is_for_the_quantised_model_and_its_own_table(tmp_path):
    class Quantised(Formulaic):
        def _kernel(self, step):
            return super()._kernel(step) / (3 if step.dtype == "int8" else 1)

    source, lut = (
        through("legacy", mlp(32, 256, 16), (torch.ones(1, 32),)),
        secateur.Lut(Quantised()),
    )
    lut.profile(source, quantize="int8")
    lut.save(tmp_path / "device.lut")
    options = {"data": torch.randn(64, 32), "quantize": "int8", "lut": tmp_path / "device.lut"}
    assert secateur.compile(source, speedup=2.5, **options).report.widths[0].after == 256
    assert secateur.compile(source, speedup=5.9, **options).report.widths[0].after in (120, 128)


def test_onnx_runtime_times_int8_kernels():
    layers = secateur.Lut().profile(
        nn.Conv2d(32, 32, 3), torch.ones(1, 32, 32, 32), quantize="int8"
    )
    layers += secateur.Lut().profile(nn.Linear(256, 256), torch.ones(1, 64, 256), quantize="int8")
    assert all(layer.milliseconds > secateur.compiler.lut.LEAST_MILLISECONDS for layer in layers)
