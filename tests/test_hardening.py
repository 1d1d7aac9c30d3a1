"""Damaged and oversized files, and failures on the way, end in a message and nothing else."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
import secateur
import torch
from click.testing import CliRunner
from formulaic import Formulaic
from hard_cases import CASES
from onnx import TensorProto, helper
from secateur.tools.cli import main
from support import export, halve, mlp

X = torch.ones(1, 6)
MEMORY_CAP = 3 * 2**30


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(export(mlp(6, 32, 3), (X,)), "m.onnx")


def model_of(nodes, shape=(1, 4), functions=(), initializers=()):
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
        for n, s in (("x", shape), ("y", None))
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    graph = helper.make_graph(nodes, "g", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=8)


def _external(location, offset="0"):
    weight = TensorProto(
        name="w", dims=[4], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
    )
    weight.external_data.add(key="location", value=location)
    weight.external_data.add(key="offset", value=offset)
    return model_of([helper.make_node("Add", ["x", "w"], ["y"])], initializers=[weight])


def _functions(depth, calls):
    def body(level):
        op, domain = (f"f{level - 1}", "own") if level else ("Relu", "")
        names = ["x", *(f"t{i}" for i in range(calls - 1)), "y"]
        return [helper.make_node(op, [a], [b], domain=domain) for a, b in pairwise(names)]

    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    made = [
        helper.make_function("own", f"f{n}", ["x"], ["y"], body(n), opsets) for n in range(depth)
    ]
    return model_of(body(depth), functions=made)


def _expanding():
    sizes = onnx.numpy_helper.from_array(np.array([2**20, 2**14, 4]), "sizes")
    nodes = [
        helper.make_node("Expand", ["x", "sizes"], ["z"]),
        helper.make_node("ReduceSum", ["z"], ["y"]),
    ]
    return model_of(nodes, initializers=[sizes])


def _hollow_weight():
    weight = TensorProto(name="w", dims=[4, 2**34], data_type=TensorProto.FLOAT, raw_data=b"1234")
    return model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], initializers=[weight])


FILES = {
    "cut short": lambda: Path("m.onnx").read_bytes()[:300],
    "holds no graph": lambda: b"",
    "not an ONNX model": lambda: b"\x89PNG\r\n\x1a\n" + bytes(40),
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "cannot read the model's weights": lambda: _external("missing.data"),
    "outside the model's folder": lambda: _external("../m.onnx"),
    "is damaged": lambda: _external("m.onnx", "abc"),
    "cycle": lambda: model_of(
        [helper.make_node("Add", ["x", "y"], ["z"]), helper.make_node("Relu", ["z"], ["y"])]
    ),
    "nodes; the limit": lambda: _functions(12, 9),
    "deep": lambda: _functions(40, 1),
    "'x' of shape": lambda: model_of([helper.make_node("Relu", ["x"], ["y"])], (2**20, 2**20)),
    "'z' of shape": _expanding,
    "holds less than its shape": _hollow_weight,
}


def test_bad_models_are_refused_under_a_memory_cap():
    for index, make in enumerate(FILES.values()):
        made = make()
        Path(f"{index}.onnx").write_bytes(
            made if isinstance(made, bytes) else made.SerializeToString()
        )
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP},) * 2)
from secateur.tools.cli import main
for index in range({len(FILES)}):
    try:
        main(["inspect", f"{{index}}.onnx"])
    except SystemExit as exit:
        print(exit.code)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["2"] * len(FILES), done.stderr
    for cause, line in zip(FILES, done.stderr.splitlines(), strict=True):
        assert line.startswith("Error: ") and cause in line


def test_a_state_dict_is_no_model():
    with pytest.raises(secateur.InputError, match="load the state dict into its model"):
        secateur.analyze(mlp(6, 3).state_dict(), X)


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_nothing_is_unpickled_and_no_remote_code_runs():
    torch.save(Trap(), "m.pt")
    np.save("objects.npy", np.array([Trap()]))
    Path("hub").mkdir()
    Path("hub/code.py").write_text("open('sprung', 'w')")
    Path("hub/config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "code.Config"}}))
    for line in (
        "inspect m.pt",
        "inspect hf:hub",
        "compile m.onnx -o a.onnx --ratio 0.5 --data objects.npy",
    ):
        assert CliRunner().invoke(main, line.split(), catch_exceptions=False).exit_code == 2
    assert not Path("sprung").exists()


def test_ctrl_c_while_writing_leaves_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(secateur.Plan, "write", interrupt)
    result = CliRunner().invoke(main, "compile m.onnx -o a.onnx --ratio 0.5".split())
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (130, "Error: interrupted")
    assert list(Path().iterdir()) == [Path("m.onnx")]


def test_a_read_only_folder_is_refused_before_the_model_is_read(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write anywhere
    result = CliRunner().invoke(main, "compile missing.onnx -o a.onnx --ratio 0.5".split())
    assert result.exit_code == 2 and "read-only" in result.stderr


def test_a_users_files_in_the_way_are_left_alone():
    Path("a.recovery").mkdir()
    np.save("a.recovery/x.npy", torch.randn(16, 6).numpy())
    line = "compile m.onnx -o a.onnx --ratio 0.5 --recover 2 --data a.recovery/x.npy --force"
    assert CliRunner().invoke(main, line.split()).exit_code == 0
    assert list(Path("a.recovery").iterdir()) == [Path("a.recovery/x.npy")]
    assert CliRunner().invoke(main, [*line.split(), "--html", "a.plan.json"]).exit_code == 2


def test_replacing_a_model_leaves_none_of_its_files():
    halve("m.onnx", data=torch.randn(16, 6)).save("a.onnx")
    assert {path.name for path in halve("m.onnx").save("a.onnx", force=True)} == {
        p.name for p in Path().glob("a.*")
    }


def mutations(raw, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        damaged, at = bytearray(raw), random.integers(len(raw))
        damaged[at : at + random.choice([0, 1, 1, 1, 9])] = random.bytes(
            random.choice([0, 1, 1, 1])
        )
        yield bytes(damaged)


def json_mutations(text, count):
    """Well-formed JSON with one value exchanged, which gets past the parser."""
    random, odd = (
        np.random.default_rng(0),
        [None, -1, 0, 1, 2**70, 0.5, "", "0.weight", "2:4", [], [0], {}],
    )
    for _ in range(count):
        parent = root = json.loads(text)
        while True:
            key = list(parent if isinstance(parent, dict) else range(len(parent)))[
                random.integers(len(parent))
            ]
            if not isinstance(parent[key], dict | list) or not parent[key] or random.random() < 0.1:
                break
            parent = parent[key]
        parent[key] = odd[random.integers(len(odd))]
        yield json.dumps(root).encode()


def survivors(path, variants, use):
    """Anything but our own error fails the test."""
    count = 0
    for variant in variants:
        Path(path).write_bytes(variant)
        try:
            use(path)
            count += 1
        except secateur.SecateurError:
            pass
    return count


@pytest.mark.parametrize("name", ["fused_qkv", "concat_plus_conv"])
def test_fuzzed_onnx(name):
    model = export(*CASES[name].build())
    raw = model.SerializeToString()
    start = raw.index(model.graph.initializer[0].SerializeToString())
    parts = zip(mutations(raw[: start + 60], 200), [raw[start + 60 :]] * 200, strict=True)
    assert 0 < survivors("f.onnx", (head + tail for head, tail in parts), secateur.analyze) < 200


def test_fuzzed_plans():
    onnx.save(export(mlp(16, 64, 16), (torch.ones(1, 16),)), "m.onnx")
    halve("m.onnx", sparsity="2:4:all", dtype="fp16").plan.save("a.json")
    raw = Path("a.json").read_bytes()
    variants = [*mutations(raw, 60), *json_mutations(raw, 200)]
    assert 0 < survivors("a.json", variants, lambda path: secateur.apply(path, "m.onnx")) < 130


def test_fuzzed_tables():
    (lut := secateur.Lut(Formulaic())).profile("m.onnx")
    lut.save("a.lut")
    raw, data = Path("a.lut").read_bytes(), torch.randn(16, 6)
    variants = [*mutations(raw, 60), *json_mutations(raw, 90)]
    assert (
        0
        < survivors(
            "a.lut",
            variants,
            lambda path: secateur.compile("m.onnx", data=data, speedup=1.5, lut=path),
        )
        < 150
    )
