import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import secateur
import torch
from formulaic import Formulaic
from hard_cases import CASES, Unit
from secateur import InputError, Lut
from secateur.compiler.kernels import find_regions
from secateur.compiler.tiles import PROBES, measure_tile
from secateur.frontends.targets.eager import EagerTorch
from secateur.frontends.targets.kernel_models import kernel_model
from secateur.frontends.targets.ort import OrtCpu, OrtProvider
from support import Formula, export, halve, mlp, run
from torch import nn

X = torch.ones(1, 32)
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TARGETS = {
    "ort-cpu": OrtCpu,
    "ort-cpu, 2 threads": lambda: OrtCpu(2),
    "any provider": lambda: OrtProvider("CPUExecutionProvider"),
    "torch-cpu": lambda: EagerTorch("cpu"),
}


@pytest.fixture(autouse=True)
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("SECATEUR_CACHE", str(tmp_path / "cache"))


def kernels_of(model, args):
    regions = find_regions(secateur.analyze(model, args).graph)
    return [region.kernel(lambda value: value.shape) for region in regions]


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
@pytest.mark.parametrize("name", CASES)
def test_every_target_can_time_every_kernel(name, front_end):
    model, args = CASES[name].build()
    kernels = kernels_of(model if front_end == "torch" else export(model, args), args)
    for target in TARGETS.values():
        assert [len(runs) for runs in target().time_kernels(kernels)] == [7] * len(kernels)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(8, 8, 3, padding="same", dilation=2),
        nn.Conv2d(8, 8, 3, stride=2),
        nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1),
        nn.ConvTranspose2d(8, 8, 2, 2, output_padding=1),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.MaxPool2d(3, 1, dilation=2),
        nn.AdaptiveAvgPool2d(3),
        Formula(lambda m, x: x.gather(2, torch.zeros(1, 8, 3, 10).long())),
    ],
    ids=str,
)
def test_a_timed_kernel_has_the_shape_of_the_real_one(layer):
    x = torch.ones(1, 8, 10, 10)
    (step,) = kernels_of(layer, x)[-1]
    model, feeds = kernel_model((step._replace(leaves="plain"),), 1)
    assert run(model, *feeds.values())[0].shape == layer(x).shape


@CUDA
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_cuda(dtype):
    model, args = CASES["class_token"].build()
    assert Lut("torch-cuda", dtype=dtype).predict(model, args) > 0
    assert halve(model, args, target="torch-cuda", dtype=dtype, measure=True).report.speedup > 0


def test_a_convolution_is_keyed_with_its_norm_sum_and_activation():
    def forward(m, x):
        y = m.first(x)
        return (m.second.bn(m.second.conv(y)) + y).relu()

    model = Formula(forward, first=Unit(3, 16), second=Unit(16, 16))
    _, kernel = kernels_of(model, torch.ones(1, 3, 8, 8))
    assert [dict(step.attrs).get("fn", step.op) for step in kernel] == [
        "conv",
        "batch_norm",
        "Add",
        "Relu",
    ]
    assert kernel[0].operands[0].origin == "tiled"
    assert kernel != kernels_of(model.half(), torch.ones(1, 3, 8, 8).half())[1]


@pytest.mark.parametrize("tile", [4, 8, 16, 32])
@pytest.mark.parametrize("kind", ["conv", "linear", "grouped"])
def test_tiles_are_found_by_measurement(kind, tile):
    assert measure_tile(Lut(Formulaic(tile=tile)), kind) == tile


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_can_be_probed_for_tiles(target):
    lut = Lut(TARGETS[target]())
    assert {measure_tile(lut, kind) for kind in PROBES} <= {4, 8, 16, 32}


def test_each_group_has_the_alignment_of_the_kernels_that_it_meets():
    model = nn.Sequential(Unit(3, 96), Unit(96, 96), Unit(96, 96, groups=2), nn.Conv2d(96, 3, 1))
    report = halve(model, torch.ones(1, 3, 4, 4), align=None, target=Formulaic(tile=16)).report
    assert [width.after for width in report.widths] == [48, 64, 64, 3]


def test_predict_prices_any_model_a_plan_and_a_removed_block():
    lut, model = Lut(Formulaic()), mlp(32, 64, 48, 10)
    floor = 1e-3  # what kernels cost at least
    assert lut.predict(model, X) == pytest.approx((32 * 64 + 64 * 48 + 48 * 10) / 1e3, abs=floor)
    assert lut.predict(model, X, without="2") == pytest.approx((32 * 64 + 48 * 10) / 1e3, abs=floor)
    # 21 and 16 channels stay: the first takes as long as the whole of its last tile.
    plan = halve(model, X, ratio=0.675).plan
    assert lut.predict(model, X, plan=plan) == pytest.approx(
        (32 * 24 + 24 * 16 + 16 * 10) / 1e3, abs=floor
    )
    with pytest.raises(InputError, match="matches no layer"):
        lut.predict(model, X, without="9")


def test_a_cliff_between_two_widths_is_not_interpolated_away():
    class Cliff(Formulaic):
        def _kernel(self, step):
            return super()._kernel(step) * (3 if step.shape[-1] == 152 else 1)

    lut, model = Lut(Cliff()), mlp(32, 256, 10)
    for width, factor in ((144, 1), (152, 3), (160, 1)):
        plan = halve(model, X, ratio=1 - width / 256).plan
        assert lut.predict(model, X, plan=plan) == pytest.approx((32 * factor + 10) * width / 1e3)


def test_an_op_without_a_rule_is_not_free():
    assert Lut().predict(Formula(lambda m, x: torch.fft.fftshift(x)), torch.ones(256, 256)) > 0


def test_only_what_is_missing_is_measured_and_a_damaged_cache_is_measured_again(tmp_path):
    first, warm, other, damaged = (Formulaic() for _ in range(4))
    Lut(first).predict(mlp(32, 64, 10), X)
    Lut(warm).predict(mlp(32, 64, 10), X)
    Lut(other).predict(mlp(32, 64, 3), X)
    next(tmp_path.glob("cache/*.lut")).write_text('{"format": "secat')
    Lut(damaged).predict(mlp(32, 64, 10), X)
    assert [target.timed for target in (first, warm, other, damaged)] == [2, 0, 1, 2]


def test_noisy_times_are_measured_again_and_never_cached():
    model, expected = nn.Linear(32, 64), 32 * 64 / 1e3
    noisy, passing = Formulaic(noise=[2] * 3), Formulaic(noise=[2, 2])
    assert Lut(noisy).predict(model, X) == pytest.approx(2 * expected)
    assert Lut(passing).predict(model, X) == pytest.approx(expected)
    assert (noisy.timed, passing.timed) == (3, 3)


def test_compiles_at_once_lose_none_of_each_others_times():
    graphs = [secateur.analyze(nn.Linear(32, 8 * width), X) for width in range(1, 9)]
    luts = [Lut(Formulaic()) for _ in graphs]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Lut.region_times, luts, graphs))
    later = Formulaic()
    for graph in graphs:
        Lut(later).region_times(graph)
    assert later.timed == 0


def test_a_kill_while_writing_leaves_the_cache_whole_and_unlocked(tmp_path):
    Lut(Formulaic()).predict(nn.Linear(32, 8), X)
    script = """
import os, pathlib, torch, secateur, formulaic
def half(path, text, **options):
    path.write_bytes(text[:40].encode())
    os._exit(9)
pathlib.Path.write_text = half
secateur.Lut(formulaic.Formulaic()).predict(torch.nn.Linear(32, 16), torch.ones(1, 32))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent).returncode == 9
    later = Formulaic()
    Lut(later).predict(nn.Linear(32, 8), X)
    Lut(later).predict(nn.Linear(32, 16), X)
    assert later.timed == 1


def test_another_devices_table_gives_a_predicted_speedup(tmp_path):
    model, device = mlp(32, 128, 512, 10), Formulaic()
    lut = Lut(device)
    lut.profile(model, X)
    lut.save(path := tmp_path / "device.lut")
    result = secateur.compile(model, data=torch.randn(64, 32), speedup=2, lut=path, keep="0")
    assert result.report.latency.predicted and result.report.latency.target == "formulaic"
    assert 2 <= result.report.speedup <= 2.2
    assert result.report.speedup == pytest.approx(
        device.milliseconds(model) / device.milliseconds(result.model), rel=0.02
    )
    with pytest.raises(InputError, match="secateur profile"):
        secateur.compile(mlp(40, 72, 10), data=torch.randn(64, 40), speedup=2, lut=path)


def test_saving_extends_the_same_devices_table_and_spares_any_other_file(tmp_path):
    path = tmp_path / "device.lut"
    for width in (8, 16):
        (lut := Lut(Formulaic())).predict(nn.Linear(32, width), X)
        lut.save(path)
    assert len(json.loads(path.read_text())["milliseconds"]) == 2
    with pytest.raises(InputError, match="exists"):
        Lut(Formulaic(tile=16)).save(path)


def test_a_table_of_version_1_opens():
    """It was written by the first release, and must never be regenerated."""
    lut = Lut.load(Path(__file__).parent / "stored" / "version_1" / "device.lut")
    model = nn.Sequential(Unit(3, 16, 3), nn.Flatten(), nn.Linear(256, 10))
    assert lut.predict(model, torch.ones(1, 3, 4, 4)) == pytest.approx((16 * 27 + 2560) / 1e3)


def test_bench_counts_preprocessing_and_pairs_its_runs(stopped_clock):
    calls = []

    def preprocess():
        calls.append(1)
        return X

    large, small, target = mlp(32, 64, 10), mlp(32, 16, 10), Formulaic()
    latency = secateur.bench(large, small, target=target, seconds=0, preprocess=preprocess)
    expected = target.milliseconds(large) / target.milliseconds(small)
    assert (latency.speedup, *latency.speedup_interval) == pytest.approx([expected] * 3)
    assert len(calls) > 2 * latency.runs


def test_the_torch_target_times_modules_only():
    model = mlp(32, 64, 10)
    assert secateur.bench(model, None, X, target="torch-cpu", dtype="bf16", seconds=0).runs == 18
    assert torch.get_num_threads() == 1 and model[0].weight.dtype == torch.float32
    with pytest.raises(InputError, match="runs torch modules"):
        secateur.bench(export(model, (X,)), target="torch-cpu")
