"""Random graphs from the rule vocabulary, through both front ends."""

import secateur
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import Formula, assert_same, export, halve, randomised, run, weight_count
from torch import nn

SIDE = 4


def conv(inputs, outputs, kernel=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups)


def attention(m, x):
    q, k, v = m.qkv(x.flatten(2).transpose(1, 2)).unflatten(2, (3, -1, 4)).permute(2, 0, 3, 1, 4)
    return (
        ((q @ k.transpose(2, 3)).softmax(-1) @ v)
        .transpose(2, 3)
        .reshape(x.shape[0], -1, SIDE, SIDE)
    )


# From the input's channels and a width, both multiples of 8, to a module.
UNARY = {
    "conv": lambda c, w: conv(c, w, 3),
    "depthwise": lambda c, w: conv(c, c, 3, c),
    "multiplier": lambda c, w: conv(c, 2 * c, 1, c),
    "grouped": lambda c, w: conv(c, w, 1, 2),
    "many_groups": lambda c, w: conv(c, w, 1, 8),
    "transposed": lambda c, w: nn.ConvTranspose2d(c, w, 3, padding=1, groups=2),
    "batch_norm": lambda c, w: nn.BatchNorm2d(c),
    "group_norm": lambda c, w: nn.GroupNorm(4, c),
    "layer_norm": lambda c, w: Formula(
        lambda m, x: m.n(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), n=nn.LayerNorm(c)
    ),
    "prelu": lambda c, w: nn.PReLU(c),
    "relu": lambda c, w: nn.ReLU(),
    "pool": lambda c, w: nn.AvgPool2d(3, 1, 1),
    "softmax": lambda c, w: nn.Softmax(1),
    "gate": lambda c, w: Formula(
        lambda m, x: x * m.a(x.mean((2, 3), keepdim=True)).sigmoid(), a=conv(c, c)
    ),
    "mean": lambda c, w: Formula(lambda m, x: x - x.mean(1, keepdim=True)),
    "glu": lambda c, w: Formula(
        lambda m, x: torch.mul(*m.a(x).chunk(2, 1)).tanh(), a=conv(c, 2 * w)
    ),
    "slice": lambda c, w: Formula(lambda m, x: x[:, -min(c, w) :]),
    "pad": lambda c, w: Formula(lambda m, x: F.pad(x, (0, 0, 0, 0, 2, 6))),
    "shuffle": lambda c, w: Formula(
        lambda m, x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    ),
    "pixels": lambda c, w: nn.Sequential(conv(c, 4 * w), nn.PixelShuffle(2), nn.MaxPool2d(2)),
    "attention": lambda c, w: Formula(attention, qkv=nn.Linear(c, 3 * w)),
}

STEPS = st.lists(
    st.tuples(
        st.sampled_from([*UNARY, *["add", "concat"] * 4]),
        st.integers(1, 3),
        st.integers(1, 6),
        st.sampled_from([8, 16, 24]),
    ),
    min_size=3,
    max_size=10,
)


class Network(nn.Module):
    """Each step reads one or two recent tensors; the head reads all that nothing else does."""

    def __init__(self, steps):
        super().__init__()
        self.stem, self.parts, self.wiring = conv(3, 16, 3), nn.ModuleList(), []
        widths = [16]
        for kind, *back, width in steps:
            a, b = (max(len(widths) - distance, 0) for distance in back)
            if kind in UNARY:
                part = UNARY[kind](widths[a], width)
                widths.append(part(torch.zeros(2, widths[a], SIDE, SIDE)).shape[1])
            else:
                part = (
                    conv(widths[b], widths[a])
                    if kind == "add" and widths[a] != widths[b]
                    else nn.Identity()
                )
                widths.append(widths[a] + widths[b] * (kind == "concat"))
            self.parts.append(part)
            self.wiring.append((kind, a, a if kind in UNARY else b))
        self.ends = [
            i for i in range(len(widths)) if all(i not in pair for _, *pair in self.wiring)
        ]
        self.hidden = nn.Linear(sum(widths[end] for end in self.ends) * SIDE**2, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        tensors = [self.stem(x)]
        for part, (kind, a, b) in zip(self.parts, self.wiring, strict=True):
            y = part(tensors[b])
            tensors.append(
                y
                if kind in UNARY
                else tensors[a] + y
                if kind == "add"
                else torch.cat([tensors[a], y], 1)
            )
        return self.head(self.hidden(torch.cat([tensors[end] for end in self.ends], 1).flatten(1)))


SEEDED = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def built(steps):
    torch.manual_seed(0)
    return randomised(Network(steps)), torch.randn(2, 3, SIDE, SIDE)


@SEEDED
@given(STEPS, st.sampled_from([0.25, 0.5, 0.7]))
def test_parity_holds_through_both_front_ends(steps, ratio):
    model, x = built(steps)
    for source in (model, export(model, (x,), batch=True)):
        result = halve(source, x, ratio=ratio)
        assert result.report.parity.tensors > 0
        assert weight_count(result.model) < weight_count(source)
        assert run(result.model, torch.randn(3, 3, SIDE, SIDE))[0].shape == (3, 3)


@SEEDED
@given(STEPS, st.sampled_from([0, 1]))
def test_compacting_random_masks_keeps_the_outputs(steps, dim):
    model, x = built(steps)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > dim and parameter is not model.head.weight:
                parameter.movedim(dim, 0)[torch.rand(parameter.shape[dim]) < 0.4] = 0
    fresh = torch.randn(3, 3, SIDE, SIDE)
    for source in (model, export(model, (x,), batch=True)):
        small = secateur.compact(source, x, align=1, measure=False).model
        assert_same(run(small, fresh), run(model, fresh), 1e-4)
