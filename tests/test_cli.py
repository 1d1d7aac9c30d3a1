import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import secateur
import torch
from click.testing import CliRunner
from hard_cases import CASES
from secateur.tools.cli import main
from support import assert_same, export, mlp, run, weight_shapes

FACTORY = """
import torch
def build():
    print("chatter")
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(export(mlp(6, 32, 3), (torch.randn(1, 6),), batch=True), "m.onnx")
    np.savez("calib.npz", x0=torch.randn(64, 6).numpy(), labels=np.zeros(64))
    (tmp_path / "own_model.py").write_text(FACTORY)
    return tmp_path


def cli(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_compile_prints_the_summary_and_apply_replays_it(folder):
    printed = cli("compile m.onnx -o a.onnx --ratio 0.5 --data calib.npz").stdout
    for word in ("/0/Gemm", "parameters", "MACs", "median ms", "p99 ms", "Parity", "8 held-back"):
        assert word in printed
    cli("apply a.plan.json m.onnx -o b.onnx")
    assert (folder / "a.onnx").read_bytes() == (folder / "b.onnx").read_bytes()
    assert (16, 6) in weight_shapes(onnx.load("a.onnx"))


def test_a_speed_goal_on_onnx_runtime():
    onnx.save(export(mlp(64, 1024, 1024, 10), (torch.randn(16, 64),), batch=True), "wide.onnx")
    np.save("calib.npy", torch.randn(256, 64).numpy())
    line = "compile wide.onnx -o a.onnx --speedup 2 --data calib.npy --input-shape 16,64 --json"
    report = json.loads(cli(line).stdout)
    assert report["input_shapes"] == {"x0": [16, 64]}
    assert all(width["after"] % 4 == 0 for width in report["widths"][:-1])
    assert report["macs"]["after"] < report["macs"]["before"]


def test_a_factory_goes_to_onnx_or_to_a_folder():
    source = "own_model:build --input-shape 2,6"
    assert (
        json.loads(cli(f"compile {source} -o a.onnx --ratio 0.5 --json").stdout)["form"] == "class"
    )
    cli("apply a.plan.json own_model:build -o small")
    x = torch.randn(2, 6)
    assert_same(run("a.onnx", x), run(secateur.load("small", mlp(6, 32, 3)), x))


def test_inspect():
    described = json.loads(cli("inspect m.onnx --json").stdout)
    assert [(g["name"], g["width"], bool(g["pinned_by"])) for g in described["groups"]] == [
        ("/0/Gemm", 32, False),
        ("/2/Gemm", 3, True),
    ]
    assert described["barriers"] == []
    assert "model output" in cli("inspect m.onnx").stdout
    assert "Relu" in cli("inspect m.onnx --why /0/Gemm").stdout


def test_names_cannot_steer_the_terminal():
    model = onnx.load("m.onnx")
    model.graph.node[0].name = "\x1b[2Jname"
    onnx.save(model, "m.onnx")
    assert "\\x1b[2Jname" in cli("inspect m.onnx").stdout


def test_inspect_does_not_import_torch():
    script = "import secateur, sys; secateur.analyze('m.onnx'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compact():
    model = mlp(6, 32, 3)
    model[2].weight.data[:, 5:] = 0
    x = torch.randn(1, 6)
    onnx.save(export(model, (x,)), "masked.onnx")
    assert "became shape" in cli("compact masked.onnx -o a.onnx --align 1").stdout
    assert (5, 6) in weight_shapes(onnx.load("a.onnx"))
    assert_same(run("a.onnx", x), run(model, x))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("compile m.onnx -o a.onnx --speedup 2", 2, "pass --data"),
        ("compile m.onnx -o a.onnx", 2, "one goal"),
        ("compile m.onnx -o a.onnx --speedup 99 --data calib.npz", 1, "the best is"),
        ("compile m.onnx -o m.onnx --ratio 0.5 --force", 2, "never replaced"),
        ("compile m.onnx -o empty.onnx --ratio 0.5", 2, "--force"),
        ("compile m.onnx -o nowhere/a.onnx --ratio 0.5", 2, "does not exist"),
        ("compile m.onnx -o a --ratio 0.5", 2, "ends in .onnx"),
        ("compile m.onnx -o a.onnx --ratio 0.5 --keep none", 2, "matches no"),
        ("compile m.onnx -o a.onnx --ratio 0.5 --data missing.npz", 2, "cannot read"),
        ("compile m.onnx -o a.onnx --ratio 0.5 --input-shape 1,7", 2, "takes shape (batch, 6)"),
        ("compile m.onnx -o a.onnx --ratio 0.5 --input-shape y=1,6", 2, "no input 'y'"),
        ("inspect m.onnx --input-shape one", 2, "expected [NAME=]"),
        ("inspect missing.onnx", 2, "cannot read"),
        ("inspect empty.onnx", 2, "not an ONNX model"),
        ("inspect own_model.py", 2, "not an ONNX model"),
        ("inspect own_model:build", 2, "--input-shape"),
        ("inspect own_model:other", 2, "cannot load"),
        ("inspect weights.pt", 2, "never unpickled"),
    ],
)
def test_failures_name_their_cause_and_write_nothing(folder, line, status, message):
    (folder / "empty.onnx").touch()

    def contents():
        return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    before = contents()
    assert message in cli(line, status).stderr
    assert contents() == before


def test_a_failure_while_writing_leaves_nothing(folder, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(secateur.Plan, "write", full_disk)
    before = set(folder.iterdir())
    assert "No space left" in cli("compile m.onnx -o a.onnx --ratio 0.5", 2).stderr
    assert set(folder.iterdir()) == before


def test_profile_on_a_device_without_torch_then_compile_elsewhere():
    onnx.save(export(mlp(64, 1024, 1024, 10), (torch.randn(16, 64),)), "wide.onnx")
    np.save("calib.npy", torch.randn(256, 64).numpy())
    script = "import sys; sys.modules['torch'] = None; from secateur.tools.cli import main; main()"
    command = [sys.executable, "-c", script, "profile", "wide.onnx", "-o", "device.lut", "--json"]
    layers = json.loads(subprocess.check_output(command))["layers"]
    assert [layer["macs"] for layer in layers] == [16 * 64 * 1024, 16 * 1024 * 1024, 16 * 1024 * 10]
    assert "total" in cli("profile wide.onnx").stdout
    printed = cli(
        "compile wide.onnx -o a.onnx --speedup 2 --data calib.npy --lut device.lut"
    ).stdout
    assert "Predicted for ort-cpu" in printed and "not taken" in printed and "p99" not in printed


def test_bench():
    cli("compile m.onnx -o a.onnx --ratio 0.5")
    timed = json.loads(cli("bench m.onnx a.onnx --seconds 0 --input-shape 8,6 --json").stdout)
    assert timed["speedup_interval"][0] <= timed["speedup"] <= timed["speedup_interval"][1]
    assert timed["after"]["median_ms"] <= timed["after"]["p90_ms"] <= timed["after"]["p99_ms"]
    assert "Speedup" not in cli("bench m.onnx --seconds 0").stdout


def test_barriers():
    onnx.save(export(*CASES["squeeze_excite"].build()), "se.onnx")
    (barrier,) = json.loads(cli("inspect se.onnx --barriers --json").stdout)["barriers"]
    assert barrier["kind"] == "squeeze-excite" and 0 < barrier["time_share"] < 1
    assert "squeeze-excite" in cli("inspect se.onnx --barriers").stdout
