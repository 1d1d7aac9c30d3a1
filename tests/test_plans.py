import json
from pathlib import Path

import pytest
import secateur
import torch
from hard_cases import CASES
from secateur import InputError, Keep, Plan
from support import assert_same, export, halve, mlp, run

X = torch.arange(12.0).view(2, 6) / 12


@pytest.fixture
def saved(tmp_path):
    source = export(mlp(6, 16, 3), (X,))
    result = halve(source, data=torch.randn(64, 6))
    result.save(tmp_path / "small.onnx")
    return source, result, tmp_path / "small.plan.json"


def test_replay_gives_the_same_bytes(saved):
    source, result, plan = saved
    assert result.plan.tensors
    assert (
        secateur.apply(plan, source).model.SerializeToString() == result.model.SerializeToString()
    )


def test_replay_on_a_module(tmp_path):
    model = mlp(6, 16, 3)
    result = halve(model, data=torch.randn(64, 6))
    result.plan.save(tmp_path / "plan.json")
    assert_same(
        run(secateur.apply(tmp_path / "plan.json", model).model, X), run(result.model, X), 0
    )


def test_the_tensors_must_be_there_and_whole(saved):
    source, result, plan = saved
    tensors = plan.with_suffix(".safetensors")
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match="damaged"):
        secateur.apply(plan, source)
    tensors.unlink()
    with pytest.raises(InputError, match="--structure-only"):
        secateur.apply(plan, source)
    assert secateur.apply(plan, source, structure_only=True).report.widths == result.report.widths


def test_another_model_is_refused(saved):
    _, _, plan = saved
    retrained = export(mlp(6, 16, 3), (X,))
    with pytest.raises(InputError, match="other weights"):
        secateur.apply(plan, retrained)
    assert secateur.apply(plan, retrained, structure_only=True).report.widths[0].after == 8
    with pytest.raises(InputError, match="another structure"):
        secateur.apply(plan, export(mlp(6, 20, 3), (X,)), structure_only=True)
    with pytest.raises(InputError, match="made for a model in onnx"):
        secateur.apply(plan, mlp(6, 16, 3), X)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("missing", 0, [0])], "does not have"),
        ([("head.weight", 0, [0])], "pinned: model output"),
        ([("stem.bn.bias", 1, [0])], "does not fit"),
        ([("stem.bn.bias", 0, [])], "does not fit"),
        ([("stem.bn.bias", 0, [64])], "does not fit"),
        ([("stem.bn.bias", 0, [1, 0])], "ascend"),
        ([("stem.bn.bias", 0, range(1, 64))], "unequal groups"),
        ([("two.bn.bias", 0, [0, 32]), ("head.weight", 1, [1, 33])], "tied to removed"),
    ],
)
def test_senseless_edits_are_refused(edits, message):
    plan = Plan(
        [Keep(tensor=tensor, axis=axis, positions=list(kept)) for tensor, axis, kept in edits]
    )
    with pytest.raises(InputError, match=message):
        secateur.apply(plan, *CASES["grouped_conv"].build())


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"format": "secateur-plan", "version": 99}'])
def test_a_damaged_or_newer_plan_is_refused(tmp_path, damage):
    (tmp_path / "plan.json").write_text(damage)
    with pytest.raises(InputError, match="is not a plan"):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_plan_saved_by_an_editor_reads_the_same(saved, encoding):
    _, result, plan = saved
    plan.write_text(json.dumps(json.loads(plan.read_text()), indent=2), encoding, newline="\r\n")
    assert Plan.load(plan).edits == result.plan.edits


def stored_model():
    model = mlp(6, 8, 3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((torch.arange(parameter.numel()) % 7 - 3).view_as(parameter) / 8)
    return model


def test_files_of_version_1_open():
    """These were written by the first release, and must never be regenerated."""
    folder = Path(__file__).parent / "stored" / "version_1"
    expected = torch.tensor(json.loads((folder / "outputs.json").read_text())).numpy()
    assert_same(run(secateur.load(folder, mlp(6, 8, 3)), X), [expected])
    assert_same(run(secateur.apply(folder / "plan.json", stored_model()).model, X), [expected])


def test_files_of_version_2_open():
    """These were written by the second release, and must never be regenerated."""
    folder, x = Path(__file__).parent / "stored" / "version_2", torch.ones(1, 6)
    expected = torch.tensor(json.loads((folder / "outputs.json").read_text())).numpy()
    loaded, candidate = secateur.load(folder, mlp(6, 64, 8)), secateur.Candidate.load(folder)
    assert_same(run(loaded, x), [expected])
    assert loaded.secateur_sparsity == candidate.plan.marks == {"2.weight": "2:4"}
    assert {edit.edit for edit in candidate.plan.edits} == {"keep", "permute", "sparsify"}
