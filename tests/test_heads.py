"""Narrowing the queries, keys and values inside heads."""

import pytest
import secateur
import torch
import torch.nn.functional as F
from formulaic import Formulaic
from secateur.compiler.edits import NarrowHeads
from support import FRONT_ENDS, assert_same, run, through
from torch import nn

pytestmark = pytest.mark.usefixtures("stopped_clock")

WIDTH, HEAD, RANK = 48, 32, 7


class Attention(nn.Module):
    """Each head has rank 7 in a random basis, so a width of 8 loses nothing once it is turned."""

    def __init__(self, fused=False, shared=1, spelled=False, rotary=False):
        super().__init__()
        self.fused, self.shared, self.spelled, self.rotary = fused, shared, spelled, rotary
        self.head_dim, self.scale = HEAD, HEAD**-0.5
        parts = [self._low_rank(heads) for heads in (4, 4 // shared, 4 // shared)]
        if fused:
            self.qkv = self._layer(torch.cat(parts))
        else:
            self.q, self.k, self.v = map(self._layer, parts)
        self.out = nn.Linear(4 * HEAD, WIDTH)
        self.eval()

    @staticmethod
    def _low_rank(heads):
        return (torch.randn(heads, HEAD, RANK) @ torch.randn(heads, RANK, WIDTH + 1)).flatten(0, 1)

    @staticmethod
    def _layer(matrix):
        layer = nn.Linear(WIDTH, len(matrix))
        layer.weight.data, layer.bias.data = matrix[:, 1:] / 16, matrix[:, 0] / 16
        return layer

    def forward(self, x):
        batch, length, _ = x.shape
        if self.fused:
            q, k, v = (
                self.qkv(x)
                .reshape(batch, length, 3, -1, self.head_dim)
                .permute(2, 0, 3, 1, 4)
                .unbind()
            )
        else:
            shape = (batch, length, -1, self.head_dim)
            q, k, v = (part(x).view(shape).transpose(1, 2) for part in (self.q, self.k, self.v))
        if self.rotary:
            q, k = (t + t.roll(1, -1) * torch.arange(length)[:, None] / 9 for t in (q, k))
        if self.shared > 1:
            k, v = (t[:, :, None].expand(-1, -1, self.shared, -1, -1).flatten(1, 2) for t in (k, v))
        if self.spelled:
            mixed = (q @ k.mT * self.scale).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).flatten(2))


KINDS = {
    "separate": {},
    "fused": {"fused": True},
    "grouped": {"shared": 2},
    "spelled out": {"spelled": True},
}


def narrowed(source, speedup=3.5, **options):
    data = torch.randn(64, 9, WIDTH)
    return secateur.compile(source, data=data, speedup=speedup, target=Formulaic(), **options)


def taken(result):
    return [(r.kind, r.after) for r in result.report.rewrites if r.taken]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_low_rank_heads_narrow_without_loss(kind, front_end, tmp_path):
    model, x = Attention(**KINDS[kind]), torch.randn(1, 9, WIDTH)
    result = narrowed(source := through(front_end, model, (x,)))
    assert set(taken(result)) == {("narrow-heads", 8)}
    assert_same(run(result.model, x), run(model, x), 2e-3)
    result.plan.save(tmp_path / "plan.json")
    assert_same(
        run(secateur.apply(tmp_path / "plan.json", source).model, x), run(result.model, x), 0
    )
    if front_end == "torch":
        assert result.model.head_dim == 8
        result.save(tmp_path / "small")
        assert_same(run(secateur.load(tmp_path / "small", model), x), run(result.model, x), 0)


@pytest.mark.parametrize("front_end", ["legacy", "dynamo"])
def test_rotated_queries_stay_whole_while_values_narrow(front_end):
    model, x = Attention(rotary=True), torch.randn(1, 9, WIDTH)
    result = narrowed(through(front_end, model, (x,)), 1.5)
    assert [(edit.part, edit.width) for edit in result.plan.edits] == [("value", 8)]
    assert_same(run(result.model, x), run(model, x), 2e-3)


def test_a_class_with_one_head_width_is_not_given_up_for_narrower_values():
    result = narrowed(Attention(rotary=True), 1.5)
    assert result.report.form == "class" and taken(result) == [("narrow", 2)]


def test_values_that_are_fused_with_rotated_queries_stay_whole():
    model = Attention(fused=True, rotary=True)
    assert secateur.analyze(model, torch.ones(1, 9, WIDTH)).head_widths == []


def test_kept_layers_keep_the_width_of_their_heads():
    with pytest.raises(secateur.GoalError):
        narrowed(Attention(), keep="v")


def test_a_plan_cannot_widen_heads():
    plan = secateur.Plan([NarrowHeads(tensor="q.weight", part="both", width=40)])
    with pytest.raises(secateur.InputError, match="narrows heads"):
        secateur.apply(plan, Attention(), torch.ones(1, 9, WIDTH))


def test_a_stored_table_without_head_widths_still_serves(tmp_path, monkeypatch):
    model, x, lut = Attention(), torch.randn(1, 9, WIDTH), secateur.Lut(Formulaic())
    with monkeypatch.context() as earlier:
        earlier.setattr(secateur.Analysis, "head_widths", [])
        lut.profile(model, x)
    lut.save(path := tmp_path / "device.lut")
    result = secateur.compile(model, data=torch.randn(64, 9, WIDTH), speedup=3.5, lut=path)
    assert taken(result) == [("narrow-heads", 8)]


def test_a_class_is_not_trusted_on_an_example_of_zeros():
    class Rescaling(Attention):
        scale = property(lambda self: self.head_dim**-0.5, lambda self, value: None)

    result = narrowed(Rescaling(spelled=True), example_inputs=torch.zeros(1, 9, WIDTH))
    assert result.report.form == "class" and result.model.head_dim == HEAD
