"""The manual's examples run, and its commands and links hold."""

import re
import shlex
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from secateur.compiler import criteria, custom
from secateur.frontends.targets import registry
from secateur.tools.cli import main
from secateur.tools.ops_table import ops_page
from support import export, mlp

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def blocks(language, text):
    return re.findall(f"```{language}\n(.*?)```", text, re.S)


def commands(text):
    lines = "".join(blocks("sh", text)).replace("\\\n", "").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [own[own.index("secateur") + 1 :] for own in words if "secateur" in own]


EXAMPLES = {
    f"{p.name}:{n}": code
    for p, text in PAGES.items()
    for n, code in enumerate(blocks("python", text))
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registries = custom._SIGNATURES, criteria.CRITERIA, registry.REGISTERED
    with patch.dict(registries[0]), patch.dict(registries[1]), patch.dict(registries[2]):
        yield


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith("README")])
def test_library_examples(name):
    assert "assert " in EXAMPLES[name]
    exec(EXAMPLES[name], {})


def test_the_readme_runs():
    module, x = mlp(64, 1024, 1024, 10), torch.randn(16, 64)
    onnx.save(export(module, (x,)), "model.onnx")
    np.savez("calib.npz", x0=(batches := torch.randn(256, 64)).numpy())
    for arguments in commands(PAGES[ROOT / "README.md"]):
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    exec(EXAMPLES["README.md:0"], {"module": module, "x": x, "batches": batches})
    assert {path.name for path in Path().glob("*.onnx")} > {"model.onnx", "small.onnx"}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(PAGES[page]):
        main.commands[name].make_context(name, arguments)
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", PAGES[page])
    ):
        path = (page.parent / target).resolve() if target else page
        titles = re.findall("^#+ (.*)", PAGES.get(path, ""), re.M)
        assert path.exists()
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
        ]


def test_the_table_of_ops_is_current():
    assert PAGES[ROOT / "docs/ops.md"] == ops_page() + "\n"
