"""N:M, block and unstructured patterns."""

import copy
import itertools
import json
import pickle

import numpy as np
import onnx
import pytest
import secateur
import torch
from formulaic import Formulaic
from hard_cases import CASES, Unit
from polygraphy.tools.sparse import SparsityPruner
from secateur.compiler.edits import Permute
from secateur.compiler.execute.sparse import by_magnitude, by_surgeon
from secateur.compiler.sparsity import Pattern
from secateur.passes.permute import best_order
from support import FRONT_ENDS, Formula, assert_same, mlp, randomised, run, through
from torch import nn

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TWO_OF_FOUR = Pattern.parse("2:4")


def nonzeros_in_bundles(weight, size=4):
    """Along axis 1, for each output and kernel position."""
    return (weight != 0).unflatten(1, (-1, size)).sum(2)


def sparsified(model, x=None, **options):
    return secateur.compile(model, x, **{"sparsity": "2:4:all", "measure": False} | options)


def correlated(*shape):
    """Inputs of half the rank, so that a refit has something to work with."""
    mixing = torch.randn(shape[-1] // 2, shape[-1], generator=torch.Generator().manual_seed(1))
    return torch.randn(*shape[:-1], shape[-1] // 2) @ mixing / 4 + 0.05 * torch.randn(shape)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.depthwise = (
            Unit(3, 16),
            Unit(16, 32, 3),
            Unit(32, 32, 3, groups=32),
        )
        self.tokens, self.pooled, self.head = nn.Linear(32, 48), nn.Linear(48, 16), nn.Linear(16, 3)

    def forward(self, x):
        tokens = self.depthwise(self.conv(self.stem(x))).flatten(2).mT
        return self.head(self.pooled(self.tokens(tokens).relu().mean(1)).tanh())


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"ratio": 0.4, "align": 1}], ids=str)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_nvidias_checker_accepts_exactly_the_annotated_weights(front_end, options, tmp_path):
    data = torch.randn(24, 3, 6, 6)
    source = through(front_end, randomised(Mixed()), (data[:1],))
    result = sparsified(source, data=data, **options)
    reasons = [mark.reason for mark in result.report.sparsity.layers]
    assert reasons == [
        "its 3 inputs are no multiple of 16",
        None,
        "a grouped convolution",
        None,
        None,
        "its 3 outputs are no multiple of 8",
    ]
    result.save(tmp_path / "a.onnx")
    checker = SparsityPruner(model := onnx.load(tmp_path / "a.onnx"))
    checker.check()
    (note,) = (entry.value for entry in model.metadata_props if entry.key == "secateur.sparsity")
    annotated = {weight["tensor"]: weight["axis"] for weight in json.loads(note)["weights"]}
    assert annotated == {name: checker.prune_infos[name].axis for name in checker.sparse_tensors}
    types = {tensor.data_type for tensor in model.graph.initializer if tensor.name in annotated}
    assert len(annotated) == 3
    assert types == {onnx.TensorProto.FLOAT16 if "dtype" in options else onnx.TensorProto.FLOAT}
    secateur.apply(tmp_path / "a.plan.json", source).save(tmp_path / "b.onnx")
    assert_same(run(tmp_path / "b.onnx", data[:1]), run(model, data[:1]), 0)


@pytest.mark.parametrize("name", CASES)
def test_permuted_channels_keep_parity(name):
    model, args = CASES[name].build()
    result = sparsified(model, args)
    permutes = [edit for edit in result.plan.edits if isinstance(edit, Permute)]
    assert_same(
        run(secateur.apply(secateur.Plan(permutes), model, args).model, *args),
        run(model, *args),
        1e-4,
    )


def test_the_refit_loses_far_less_than_magnitude():
    model, data, test = mlp(32, 64, 64, 16), correlated(512, 32), correlated(256, 32)
    plain = copy.deepcopy(model)
    for layer in plain[::2]:
        bundles = layer.weight.data.view(-1, 4)
        bundles.scatter_(1, bundles.abs().argsort(1)[:, :2], 0)
    small = sparsified(model, data=data).model
    ours, theirs = (np.square(run(m, test)[0] - run(model, test)[0]).mean() for m in (small, plain))
    assert ours < theirs / 4
    assert all((nonzeros_in_bundles(layer.weight) <= 2).all() for layer in small[::2])


def test_survivors_are_the_least_squares_solution_for_their_mask():
    rows, matrix = correlated(400, 16).double() + 0.3 * torch.randn(400, 16), torch.randn(8, 16)
    sparse = by_surgeon(matrix, rows.T @ rows, TWO_OF_FOUR, taps=1)
    for dense, own in zip(matrix.double(), sparse, strict=True):
        best = torch.linalg.lstsq(rows[:, own != 0], rows @ dense).solution
        torch.testing.assert_close(own[own != 0].double(), best, atol=1e-3, rtol=0)


def test_the_order_is_close_to_the_best_of_all():
    scores = (1 + torch.rand(8, 6)) * torch.tensor([9.0] * 4 + [1.0] * 4)[:, None]

    def retained(order):
        return float(scores[list(order)].view(2, 4, -1).topk(2, 1).values.sum())

    halves = itertools.combinations(range(8), 4)
    best = max(retained([*half, *set(range(8)) - set(half)]) for half in halves)
    assert (
        retained(range(8)) < 0.9 * best and retained(best_order(scores, TWO_OF_FOUR)) > 0.99 * best
    )


def test_a_permutation_can_make_the_pattern_lossless():
    model, x = mlp(3, 32, 8), torch.randn(5, 3)
    model[2].weight.data[:, 16:] = 0
    small = sparsified(model, x).model
    assert (nonzeros_in_bundles(small[2].weight) == 2).all()
    assert_same(run(small, x), run(model, x))


def test_weights_that_have_the_pattern_are_recognised_and_left_alone():
    once = sparsified(mlp(32, 32, 16), data=(data := torch.randn(64, 32))).model
    again = sparsified(once, data=data)
    assert all(mark.was_sparse and mark.marked for mark in again.report.sparsity.layers)
    assert all(map(torch.equal, again.model.parameters(), once.parameters()))


@pytest.mark.parametrize(("pattern", "size", "kept"), [("1:4", 4, 1), ("4:8", 8, 4), ("2:3", 3, 2)])
def test_other_ratios(pattern, size, kept):
    small = sparsified(mlp(48, 48, 8), data=torch.randn(64, 48), sparsity=f"{pattern}:all").model
    assert all((nonzeros_in_bundles(layer.weight, size) == kept).all() for layer in small[::2])


@pytest.mark.parametrize(("pattern", "side"), [("block:16x16:0.5", 16), ("unstructured:0.5", 1)])
def test_blocks_and_single_zeros_promise_bytes_and_no_speed(pattern, side):
    result = sparsified(mlp(64, 64, 32), data=torch.randn(64, 64), sparsity=pattern)
    for layer in result.model[::2]:
        tiles = (layer.weight == 0).unflatten(0, (-1, side)).unflatten(2, (-1, side))
        assert tiles.all(3).all(1).float().mean() == tiles.float().mean() == 0.5
    assert "nothing faster" in result.report.notes[0]
    assert result.report.masks.bytes_break_even == pytest.approx(1 / (1 + side**2))


def test_convolutions_get_the_pattern_at_each_kernel_position():
    weight = torch.randn(8, 16, 3, 3)
    sparse = by_magnitude(weight.flatten(1), TWO_OF_FOUR, taps=9).view_as(weight)
    assert (nonzeros_in_bundles(sparse) == 2).all()


@pytest.mark.parametrize("text", ["4:4", "2", "0:4", "2:4:some", "block:16:0.5", "unstructured:1"])
def test_a_senseless_pattern_is_refused(text):
    with pytest.raises(secateur.InputError, match="such as 2:4"):
        sparsified(mlp(16, 16), torch.ones(1, 16), sparsity=text)


def test_a_target_without_a_sparse_path_marks_nothing():
    model, x = mlp(32, 32, 16), torch.randn(1, 32)
    result = sparsified(model, x, sparsity="2:4")
    assert "buys nothing" in result.report.notes[0] and result.plan.edits == []
    assert {m.reason for m in result.report.sparsity.layers} == {
        "the target has no sparse path for it"
    }


class Sparse(Formulaic):
    """As on a GPU, the pattern has an overhead that only a large layer makes up for."""

    name, sparse_paths = "sparse", (("2:4", "linear"),)

    def _kernel(self, step):
        dense = super()._kernel(step)
        return dense / 2 + 4 if "sparsity" in dict(step.attrs) else dense


@pytest.fixture
def stored_table(tmp_path):
    lut = secateur.Lut(Sparse())
    lut.profile(mlp(32, 256, 256, 16), torch.ones(1, 32), sparsity="2:4")
    lut.save(tmp_path / "gpu.lut")
    return tmp_path / "gpu.lut"


def test_only_a_layer_that_measures_faster_gets_the_pattern(stored_table):
    model = mlp(32, 256, 256, 16)
    report = secateur.compile(model, torch.ones(1, 32), sparsity="2:4", lut=stored_table).report
    assert [mark.marked for mark in report.sparsity.layers] == [False, True, False]
    assert report.sparsity.layers[2].reason == "it measured 0.68x of its dense speed"
    assert report.speedup == pytest.approx(
        (8.192 + 65.536 + 4.096) / (8.192 + 36.768 + 4.096), rel=1e-3
    )


@pytest.mark.parametrize("cheap", ["sparsify", "narrow"])
def test_the_search_ranks_the_pattern_against_removing_channels(cheap, stored_table):
    model = mlp(32, 256, 256, 16)
    if cheap == "sparsify":
        bundles = model[2].weight.data.view(-1, 4)
        bundles.scatter_(1, torch.rand(bundles.shape).argsort(1)[:, :2], 1e-5)
    else:
        model[4].weight.data[:, 112:] *= 1e-4
    result = secateur.compile(
        model, data=torch.randn(256, 32), speedup=1.5, sparsity="2:4", lut=stored_table
    )
    assert [rewrite.kind for rewrite in result.report.rewrites if rewrite.taken] == [cheap]


def test_masks_survive_saving_loading_and_training(tmp_path):
    result = sparsified(mlp(32, 32, 16), x := torch.randn(8, 32))
    result.save(tmp_path)
    loaded = secateur.load(tmp_path, mlp(32, 32, 16))
    thawed = sparsified(mlp(32, 32, 16).requires_grad_(False), x).model.requires_grad_()
    for model in (
        result.model,
        loaded,
        copy.deepcopy(loaded),
        pickle.loads(pickle.dumps(loaded)),
        thawed,
    ):
        before, optimizer = model[0].weight.clone(), torch.optim.AdamW(model.parameters(), 0.1)
        for _ in range(3):
            model(x).square().sum().backward()
            optimizer.step()
        assert torch.equal(model[0].weight != before, before != 0)


def test_masks_survive_int8_and_recovery():
    source = through("legacy", mlp(32, 32, 16), (torch.ones(1, 32),))
    model = sparsified(source, data=torch.randn(64, 32), quantize="int8", recover=12).model
    weights = [onnx.numpy_helper.to_array(t) for t in model.graph.initializer if len(t.dims) == 2]
    assert [weight.dtype for weight in weights] == [np.int8] * 2
    assert all((nonzeros_in_bundles(torch.tensor(weight)) <= 2).all() for weight in weights)
    assert len(json.loads(model.metadata_props[-1].value)["weights"]) == 2


def test_channels_that_an_unreached_layer_reads_keep_their_order():
    model = Formula(lambda m, x: m.body(x), body=mlp(3, 32, 8), auxiliary=nn.Linear(32, 2))
    assert not any(isinstance(e, Permute) for e in sparsified(model, torch.ones(1, 3)).plan.edits)


def test_channels_of_a_tensor_that_the_module_does_not_hold_keep_their_order():
    gains, x = torch.rand(32), torch.randn(1, 3)
    model = Formula(lambda m, x: m.b(m.a(x) * gains), a=nn.Linear(3, 32), b=nn.Linear(32, 8))
    result = sparsified(model, x)
    assert result.report.form == "class" and torch.equal(result.model.a.weight, model.a.weight)


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
def test_pruning_a_marked_model_again_keeps_its_pattern(front_end):
    data = torch.randn(64, 32)
    marked = sparsified(through(front_end, mlp(32, 64, 64, 8), (data[:1],)), data=data).model
    again = sparsified(marked, data=data, sparsity=None, ratio=0.5)
    assert [mark.marked for mark in again.report.sparsity.layers] == [True] * 3
    assert all(
        (nonzeros_in_bundles(torch.tensor(w)) <= 2).all()
        for w in again.plan.tensors.values()
        if w.ndim == 2
    )


def test_recovery_keeps_zeros_that_nothing_marks():
    model, data = mlp(32, 32, 8), torch.randn(200, 32)
    masked = sparsified(through("legacy", model, (data[:1],)), sparsity="unstructured:0.5").model
    weights = secateur.recover(masked, model, data, steps=12).plan.tensors.values()
    assert [(weight == 0).mean() for weight in weights if weight.ndim == 2] == [0.5, 0.5]


def test_a_pattern_never_erases_a_whole_layer():
    small = sparsified(mlp(64, 16), torch.ones(1, 64), sparsity="block:16x16:0.9").model
    assert small[0].weight.count_nonzero() == 256


def test_activations_that_overflow_in_fp16_are_refused():
    model = mlp(16, 16, 8)
    model[0].weight.data *= 3e4
    with pytest.raises(secateur.InputError, match="overflows in fp16"):
        sparsified(
            through("legacy", model, (torch.ones(1, 16),)),
            data=9 * torch.randn(16, 16),
            dtype="fp16",
        )


def test_a_plan_cannot_exchange_pinned_channels():
    plan = secateur.Plan([Permute(tensor="2.weight", axis=0, positions=[1, 0])])
    with pytest.raises(secateur.InputError, match="pinned"):
        secateur.apply(plan, mlp(3, 8, 2), torch.ones(1, 3))


def test_semi_structured_tensors_need_the_pattern_and_a_gpu():
    small = sparsified(mlp(32, 32, 16), torch.ones(1, 32)).model
    with pytest.raises(secateur.InputError, match="on a GPU"):
        secateur.to_semi_structured(small)
    small[0].weight.data.fill_(1)
    with pytest.raises(secateur.InputError, match="lost its 2:4"):
        secateur.to_semi_structured(small)


@CUDA
def test_semi_structured_tensors_compute_the_same():
    small, x = (
        sparsified(mlp(128, 256, 128), torch.ones(1, 128)).model.cuda().half(),
        torch.randn(64, 128),
    )
    packed = secateur.to_semi_structured(small)
    assert isinstance(packed[0].weight, torch.sparse.SparseSemiStructuredTensor)
    torch.testing.assert_close(packed(x.cuda().half()), small(x.cuda().half()), atol=1e-2, rtol=0)


@CUDA
def test_a_gpu_times_the_pattern_and_calibrates():
    options = {"target": "torch-cuda", "dtype": "fp16", "device": "cuda", "sparsity": "2:4"}
    result = secateur.compile(mlp(128, 256, 128), data=torch.randn(64, 128), ratio=0.5, **options)
    assert result.report.quality.refitted and all(m.gain > 0 for m in result.report.sparsity.layers)
