"""The search and its correction, on a target whose times follow from formulas."""

import itertools

import numpy as np
import pytest
import secateur
import torch
from formulaic import Formulaic
from secateur.compiler.cost import CostModel
from secateur.compiler.lut import Lut
from secateur.compiler.progress import Progress
from secateur.compiler.ranking import Ranking
from secateur.compiler.search import search_widths
from secateur.passes import pipeline, rank
from support import FRONT_ENDS, Formula, assert_same, halve, mlp, run, through, weight_count
from torch import nn

WIDTHS = (32, 256, 256, 128, 10)


pytestmark = pytest.mark.usefixtures("stopped_clock")


@pytest.fixture
def model():
    return mlp(*WIDTHS)


def compile_on(target, model, **goal):
    return secateur.compile(model, data=torch.randn(64, WIDTHS[0]), target=target, **goal)


@pytest.mark.parametrize("overhead", [0, 60])
@pytest.mark.parametrize("speedup", [1.2, 2])
def test_the_measured_speedup_meets_the_goal_even_if_the_lut_is_wrong(model, speedup, overhead):
    target = Formulaic(overhead)
    result = compile_on(target, model, speedup=speedup)
    actual = target.milliseconds(model) / target.milliseconds(result.model)
    assert speedup <= actual <= 1.1 * speedup
    assert result.report.speedup == pytest.approx(actual)
    assert all(width.after % 8 == 0 for width in result.report.widths[:-1])


def test_latency_goal(model):
    target = Formulaic(20)
    assert 60 / 1.1 <= target.milliseconds(compile_on(target, model, latency_ms=60).model) <= 60


def test_a_model_that_is_fast_enough_stays_whole(model):
    result = compile_on(Formulaic(), model, latency_ms=1000)
    assert weight_count(result.model) == weight_count(model)
    assert "already" in result.report.notes[0]


def test_a_miss_in_the_final_timing_is_searched_again(model, monkeypatch):
    target, finals = Formulaic(), []

    def measure(job):
        target.drift = [] if finals else [1, 1.2]  # the source, then the result
        pipeline.measure(job)
        finals.append(job.latency.speedup)

    monkeypatch.setattr(pipeline, "FINISH", (*pipeline.FINISH[:-1], measure))
    assert compile_on(target, model, speedup=1.5).report.speedup == finals[1]
    assert finals[0] < 1.5 <= finals[1]


def test_an_unreachable_goal_states_the_best(model):
    target = Formulaic(100)
    best = target.milliseconds(model) / target.milliseconds(mlp(32, 8, 8, 8, 10))
    with pytest.raises(secateur.GoalError, match=f"the best is {best:.2f}x"):
        compile_on(target, model, speedup=3)


def test_time_is_taken_from_the_layer_that_matters_least():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud = mlp(32, 128, 10), mlp(32, 128, 10)

        def forward(self, x):
            return 0.001 * self.faint(x) + self.loud(x)

    small = compile_on(Formulaic(), Two().eval(), speedup=1.4).model
    assert small.loud[0].out_features == 128
    assert small.faint[0].out_features < 64


def test_the_search_is_close_to_an_exhaustive_one():
    analysis = secateur.analyze(mlp(32, 64, 48, 64, 10), torch.randn(1, 32))
    legal = {group: group.legal_steps([(group.width, 8)]) for group in analysis.prunable}
    cost = CostModel(analysis, Lut(Formulaic()), Progress())
    rankings = {
        group: Ranking(None, scale * np.arange(group.steps + 1.0) ** 2)
        for group, scale in zip(legal, (1, 3, 0.5), strict=True)
    }

    def time(a, b, c):
        return (32 * a + a * b + b * c + c * 10) / 1e3

    def loss(*widths):
        return sum(rankings[g].loss[g.steps - kept] for g, kept in zip(legal, widths, strict=True))

    for budget in (3.0, 5.0, 7.0):
        found = list(search_widths(cost, legal, rankings, budget).values())
        best = min(loss(*w) for w in itertools.product(*legal.values()) if time(*w) <= budget)
        assert time(*found) <= budget
        assert loss(*found) <= 1.15 * best
        assert cost.latency(
            {g: w / g.steps for g, w in zip(legal, found, strict=True)}
        ) == pytest.approx(time(*found))


class Classifier(nn.Module):
    def __init__(self, token):
        super().__init__()
        self.token, self.mixed = token, nn.Linear(32, 32)
        self.last, self.norm, self.head = mlp(32, 256, 32), nn.LayerNorm(32), nn.Linear(32, 10)

    def forward(self, x):
        x = x + self.mixed(x).mean(1, keepdim=True)
        return self.head(self.norm(x + self.last(x))[:, self.token])


@pytest.mark.parametrize("token", [0, -1])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_tokens_that_nothing_reads_go_first_and_exactly(front_end, token, tmp_path):
    model, x, lut = Classifier(token).eval(), torch.randn(1, 9, 32), secateur.Lut(Formulaic())
    lut.profile(source := through(front_end, model, (x,)), x)
    lut.save(tmp_path / "device.lut")
    result = secateur.compile(
        source, data=torch.randn(32, 9, 32), speedup=2, lut=tmp_path / "device.lut"
    )
    assert [r.kind for r in result.report.rewrites if r.taken] == ["trim-tokens"]
    assert result.report.macs.after == 9 * 32 * 32 + 2 * 32 * 256 + 320
    assert_same(run(result.model, x), run(model, x))
    assert_same(run(secateur.apply(result.plan, source).model, x), run(result.model, x), 0)
    if front_end == "torch":
        result.save(tmp_path / "small")
        for small in (result.model, secateur.load(tmp_path / "small", Classifier(token))):
            assert small.last(x).shape == (1, 1, 32)


def test_a_frontier_shares_one_calibration(model, monkeypatch):
    calls, calibrate = [], rank.calibrate
    monkeypatch.setattr(rank, "calibrate", lambda *a, **k: calls.append(calibrate(*a, **k)))
    target, data = Formulaic(), torch.randn(64, WIDTHS[0])
    results = secateur.frontier(model, data=data, speedups=[1.25, 2], target=target)
    alone = secateur.compile(model, data=data, speedup=1.25, target=target)
    speedups = [target.milliseconds(model) / target.milliseconds(r.model) for r in results]
    assert len(calls) == 2 and 1.25 <= speedups[0] < 1.4 and 2 <= speedups[1] < 2.2
    assert results[0].plan.digest() == alone.plan.digest()


def test_waves_give_the_widths_of_a_single_pass(model, monkeypatch):
    data = torch.randn(400, WIDTHS[0])
    single = secateur.compile(model, data=data, speedup=2, target=Formulaic())
    monkeypatch.setattr(rank, "WAVE_BYTES", 1)
    waves = secateur.compile(model, data=data, speedup=2, target=Formulaic())
    assert waves.report.quality.divergence < 1.3 * single.report.quality.divergence


@pytest.mark.parametrize(
    ("criterion", "kept"),
    [("magnitude", 0), ("activation", 1), ("taylor", 2), ("obd", 3), ("obs", 4)],
)
def test_each_criterion_keeps_its_own_favourite(criterion, kept):
    """Channel 0 has the largest weights, 1 the largest effect on an output that hardly counts, 2 a
    large mean, 3 the most variance but many near twins, and 4 is like no other."""
    hidden, head = nn.Linear(3, 16), nn.Linear(16, 2)
    hidden.weight.data, hidden.bias.data = torch.zeros(16, 3), torch.zeros(16)
    hidden.weight.data[0, 0], hidden.bias.data[1:3] = 50, torch.tensor([100.0, 10])
    hidden.weight.data[3:, 1] = 1
    hidden.weight.data[3, 1], hidden.weight.data[4] = 2, torch.tensor([0, 0, 1.6])
    head.weight.data, head.bias.data = torch.zeros(2, 16), torch.zeros(2)
    head.weight.data[0, 2:], head.weight.data[1, :2] = 0.1, torch.tensor([9.0, 1])
    model = Formula(
        lambda m, x: m.head(m.hidden(x)) * torch.tensor([1, 1e-5]), hidden=hidden, head=head
    )
    data = torch.randn(512, 3) * torch.tensor([1e-6, 1, 1])
    ratio = 15 / 16 if criterion != "obs" else 14 / 16
    (edit,) = halve(model, data=data, ratio=ratio, criterion=criterion).plan.edits
    assert kept in edit.positions
