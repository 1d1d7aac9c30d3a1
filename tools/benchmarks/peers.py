"""The peers, each in its best configuration without training."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ...api import analyze
from ...compiler.graph import Feeds
from ...compiler.sparsity import HARDWARE_COLUMNS, HARDWARE_ROWS
from ...frontends.onnx.annotation import layer_weights
from ...latency import bench
from .tasks import Task, first_outputs, items_of

# A peer may fall a little short of the goal, so that it never prunes more than Secateur must.
SHORTEST, LONGEST = 0.97, 1.02
MOST_TRIALS, TRIAL_SECONDS, HIGHEST_RATIO = 5, 2.0, 0.95
# Calibration is by size: 384 images or sentences, and fewer long windows.
GRADIENT_SAMPLES, BATCH = 384, 8
SELECTION_SAMPLES, FINETUNE_SAMPLES, WANDA_SAMPLES, SPARSE_SAMPLES = 16, 16, 32, 64
# The shares of its transformer blocks that onnxsim tries dropping, for each 1x of speedup.
DROPPED_BLOCKS = 1 / 3

Pruner = Callable[[float], tuple[onnx.ModelProto, Any]]


class Reached(NamedTuple):
    speedup: float
    model: onnx.ModelProto
    module: Any


def at_speedup(prune: Pruner, dense: onnx.ModelProto, example: Feeds, goal: float) -> Reached:
    """What `prune` gives at the ratio whose measured speedup is nearest to the goal."""
    ratio, points, trials = 1 - 1 / goal, [(0.0, 1.0)], []
    for _ in range(MOST_TRIALS):
        pruned = prune(ratio)
        speedup = bench(dense, pruned[0], example, seconds=TRIAL_SECONDS).speedup
        trials.append(Reached(speedup, *pruned))
        if SHORTEST <= speedup / goal <= LONGEST:
            break
        points.append((ratio, 1 / speedup))
        (a, time_a), (b, time_b) = sorted(points, key=lambda p: abs(p[1] - 1 / goal))[:2]
        slope = min((time_b - time_a) / (b - a), -0.05)
        ratio = float(np.clip(a + (1 / goal - time_a) / slope, 0.01, HIGHEST_RATIO))
        if any(ratio == tried for tried, _ in points):
            break
    return min(trials, key=lambda trial: abs(trial.speedup - goal))


def closest(task: Task, dense: onnx.ModelProto, models: list[onnx.ModelProto]) -> onnx.ModelProto:
    """To the original, on calibration samples."""
    items = items_of(task.calibration)[-SELECTION_SAMPLES:]

    def likeness(model: onnx.ModelProto) -> float:
        pairs = zip(first_outputs(dense, items), first_outputs(model, items), strict=True)
        return -sum(float((a - b).var(-1).mean()) for a, b in pairs)

    return max(models, key=likeness) if len(models) > 1 else models[0]


def _batches(task: Task) -> Iterator[tuple[dict[str, Tensor], slice]]:
    for index, batch in enumerate(items_of(task.calibration, BATCH)[: GRADIENT_SAMPLES // BATCH]):
        rows = slice(index * BATCH, (index + 1) * BATCH)
        yield {name: torch.from_numpy(array) for name, array in batch.items()}, rows


def taylor_pruner(
    module: nn.Module,
    example: Feeds,
    inner: set[str],
    heads: dict[str, int],
    ratio: float,
) -> Any:
    """Torch-Pruning's pruner. `inner` and `heads` name the layers whose outputs it may cut."""
    import torch_pruning

    layers = {name: m for name, m in module.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    return torch_pruning.pruner.BasePruner(
        module,
        {name: torch.from_numpy(array) for name, array in example.items()},
        torch_pruning.importance.GroupTaylorImportance(normalizer=None),
        global_pruning=True,
        pruning_ratio=ratio,
        round_to=16,
        ignored_layers=[m for name, m in layers.items() if name not in inner | heads.keys()],
        num_heads={layers[name]: count for name, count in heads.items()},
        out_channel_groups={},
        prune_num_heads=bool(heads),
        prune_head_dims=False,
        head_pruning_ratio=ratio if heads else 0.0,
        output_transform=lambda output: output if isinstance(output, Tensor) else output[0],
    )


def hints(module: nn.Module, example: Feeds) -> tuple[set[str], dict[str, int]]:
    """The inner layers, and the head counts of those with as many keys as queries."""
    groups = analyze(module, example).prunable
    inner = {node.name for g in groups if g.kind == "channels" for node in g.producers}
    even = (
        g for g in groups if g.kind == "heads" and len({n.output.size for n in g.producers}) < 2
    )
    return inner, {node.name: group.width for group in even for node in group.producers}


def torch_pruning(task: Task, dense: onnx.ModelProto, goal: float) -> onnx.ModelProto:
    """Taylor ranking with labels, over inner widths and perhaps heads; norms are re-estimated."""
    module = task.module
    inner, all_heads = hints(module, task.example)
    if all(parameter.grad is None for parameter in module.parameters()):
        for batch, rows in _batches(task):
            task.training_loss(batch, rows).backward()

    def prune(heads: dict[str, int], ratio: float) -> tuple[onnx.ModelProto, nn.Module]:
        small = copy.deepcopy(module)
        for own, source in zip(small.parameters(), module.parameters(), strict=True):
            own.grad = torch.zeros_like(own) if source.grad is None else source.grad.clone()
        taylor_pruner(small, task.example, inner, heads, ratio).step()
        for name in heads:
            parent = small.get_submodule(name.rpartition(".")[0])
            share = small.get_submodule(name).out_features / module.get_submodule(name).out_features
            source = module.get_submodule(name.rpartition(".")[0])
            for size in {"num_heads", "attn_dim"} & vars(parent).keys():
                setattr(parent, size, round(getattr(source, size) * share))
        return task.export(small), small

    baseline, options = task.export(module), [{}, all_heads] if all_heads else [{}]
    found = [at_speedup(partial(prune, heads), baseline, task.example, goal) for heads in options]
    enough = min(0.9 * goal, max(reached.speedup for reached in found))
    fast = (reached for reached in found if reached.speedup >= enough)
    models = [task.export(r.module) if _renormalise(task, r.module) else r.model for r in fast]
    return closest(task, dense, models)


@torch.no_grad()
def _renormalise(task: Task, module: nn.Module) -> bool:
    norms = [part for part in module.modules() if isinstance(part, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.train().momentum = None
    for batch, _ in _batches(task) if norms else ():
        module(**batch)
    module.eval()
    return bool(norms)


def onnxsim(task: Task, dense: onnx.ModelProto, goal: float) -> onnx.ModelProto:
    """Dropped blocks, activation-weighted widths ranked globally, and its least-squares refit."""
    import onnxsim as tool

    items = items_of(task.calibration)
    shapes = {name: list(array.shape) for name, array in task.example.items()}
    simple = tool.simplify(dense, overwrite_input_shapes=shapes)[0]
    dropped = tool.apply_transformer_block_pruning(
        simple, items[:FINETUNE_SAMPLES], sparsity=min(DROPPED_BLOCKS * (goal - 1), 0.5)
    )
    shallow = tool.simplify(dropped)[0]

    def prune(with_heads: bool, ratio: float) -> tuple[onnx.ModelProto, None]:
        some = items[:WANDA_SAMPLES]
        model = tool.apply_structured_wanda_pruning(
            shallow, some, sparsity=ratio, global_sparsity=True
        )
        if with_heads:
            model = tool.apply_attention_head_wanda_pruning(model, some, sparsity=ratio)
        return model, None

    reached = at_speedup(partial(prune, False), dense, task.example, goal)
    if reached.speedup < 0.9 * goal:
        reached = at_speedup(partial(prune, True), dense, task.example, goal)
    refitted = tool.apply_pruning_finetune(shallow, reached.model, items[:FINETUNE_SAMPLES])
    return closest(task, dense, [reached.model, refitted])


def _eligible(model: onnx.ModelProto) -> dict[str, int]:
    """The weights that Secateur marks 2:4, each with its reduction axis."""
    return {
        name: axis
        for name, tensor, axis in layer_weights(model.graph)
        if not tensor.dims[axis] % HARDWARE_COLUMNS and not tensor.dims[1 - axis] % HARDWARE_ROWS
    }


def magnitude_sparsity(task: Task, dense: onnx.ModelProto, goal: float) -> onnx.ModelProto:
    model, axes = copy.deepcopy(dense), _eligible(dense)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in axes):
        weight = np.moveaxis(onnx.numpy_helper.to_array(tensor), axes[tensor.name], -1)
        bundles = weight.reshape(-1, 4).copy()
        np.put_along_axis(bundles, np.abs(bundles).argsort(1)[:, :2], 0, 1)
        tensor.raw_data = np.moveaxis(
            bundles.reshape(weight.shape), -1, axes[tensor.name]
        ).tobytes()
    return model


def onnxsim_sparsity(task: Task, dense: onnx.ModelProto, goal: float) -> onnx.ModelProto:
    """The better of its SparseGPT and Wanda, on no more layers than Secateur marks."""
    import onnxsim as tool

    items, eligible, models = items_of(task.calibration)[:SPARSE_SAMPLES], _eligible(dense), []
    original = {tensor.name: tensor for tensor in dense.graph.initializer}
    for prune in (tool.apply_sparsegpt_pruning, tool.apply_wanda_pruning):
        models.append(prune(dense, items, n=2, m=4))
        for tensor in models[-1].graph.initializer:
            if tensor.name in original.keys() - eligible.keys():
                tensor.CopyFrom(original[tensor.name])
    return closest(task, dense, models)


def runtime_int8(task: Task, dense: onnx.ModelProto, goal: float) -> onnx.ModelProto:
    """ONNX Runtime's own static quantisation, with a scale for each channel."""
    from onnxruntime import quantization

    items = iter(items_of(task.calibration)[:SPARSE_SAMPLES])
    reader = SimpleNamespace(get_next=partial(next, items, None))
    with TemporaryDirectory() as folder:
        source, result = Path(folder, "dense.onnx"), Path(folder, "int8.onnx")
        onnx.save(dense, source)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, result, reader, per_channel=True, activation_type=unsigned
        )
        return onnx.load(result)


PEERS = {
    "torch-pruning": torch_pruning,
    "onnxsim": onnxsim,
    "magnitude-2:4": magnitude_sparsity,
    "onnxsim-2:4": onnxsim_sparsity,
    "onnxruntime-int8": runtime_int8,
}
