"""`inspect` in a terminal, as DOT, and the HTML report in a real browser."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from hard_cases import CASES
from playwright.sync_api import sync_playwright
from secateur.tools.cli import main
from support import Formula, export
from torch import nn

HOSTILE = '</script><img src=x onerror="document.title=1">"\\N&lt;\x1b[2J'


def cli(line, *more):
    result = CliRunner().invoke(main, [*line.split(), *more], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def forward(m, x):
        y = m.stem(x)
        return m.head(y + m.down(m.up(y).relu()))

    monkeypatch.chdir(tmp_path)
    sizes = {"stem": (8, 64), "up": (64, 128), "down": (128, 64), "head": (64, 3)}
    model = Formula(forward, **{name: nn.Linear(*pair) for name, pair in sizes.items()})
    onnx.save(export(model, (torch.ones(1, 8),)), "m.onnx")


def renamed(name):
    model = onnx.load("m.onnx")
    model.graph.node[1].name = name
    onnx.save(model, "m.onnx")


def test_each_group_has_its_layers_sizes_and_alignment():
    stream, inner, output = json.loads(cli("inspect m.onnx --time --json"))["groups"]
    assert (stream["kind"], stream["producers"]) == ("stream", ["/stem/Gemm", "/down/Gemm"])
    assert (inner["parameters"], inner["macs"]) == (2 * 64 * 128 + 128 + 64, 2 * 64 * 128)
    assert (
        inner["alignment"] in (4, 8, 16, 32) and 0 < inner["milliseconds"] < stream["milliseconds"]
    )
    assert output["alignment"] is None and "model output" in output["pinned_by"]


def test_filters_and_why():
    assert [g["name"] for g in json.loads(cli("inspect m.onnx --filter /u* --json"))["groups"]] == [
        "/up/Gemm"
    ]
    assert re.findall("'(.*)'", cli("inspect m.onnx --why /stem --why /head")) == [
        "/stem/Gemm",
        "/Add",
        "/head/Gemm",
    ]
    onnx.save(
        export(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), (torch.ones(1, 4),)), "m.onnx"
    )
    assert "shares no channels" in cli("inspect m.onnx --why /0 --why /2")


def test_it_fits_80_columns_and_keeps_names_whole():
    renamed(name := "/encoder/layer.11/attention/output/and/so/on/dense/MatMul")
    printed = cli("inspect m.onnx --time")
    assert max(map(len, printed.splitlines())) <= 80 and name in printed.splitlines()


def test_dot_has_the_couplings_and_escapes_names():
    renamed(HOSTILE)
    printed = cli("inspect m.onnx --dot")
    assert re.findall(r"g\d -> g\d", printed) == ["g0 -> g1", "g0 -> g2", "g1 -> g0"]
    outside_labels = re.sub(r'"(\\.|[^"\\])*"', "", printed)
    assert not re.search('["<\x1b]', outside_labels) and "\\\\N&amp;lt;" in printed


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, name):
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.endswith(name) or faults.append(request.url))
    page.goto(Path(name).absolute().as_uri())
    assert faults == []
    return page


def test_clicking_a_group_lights_up_its_layers_and_names_stay_text(browser):
    renamed(HOSTILE)
    cli("inspect m.onnx --html a.html")
    page, shown = opened(browser, "a.html"), HOSTILE.replace("\x1b", "\\x1b")
    page.locator("#groups tbody tr").nth(1).click()
    assert page.locator("#layers tr.produces td:first-child").all_inner_texts() == [shown]
    assert page.locator("#layers tr.reads td:first-child").all_inner_texts() == ["/down/Gemm"]
    assert page.locator("#staircases h3:visible").all_inner_texts() == [shown]
    assert page.locator("img").count() == 0 and page.title() == "m.onnx · Secateur"


def test_a_compiles_page_has_every_part_of_its_report(browser):
    onnx.save(export(*CASES["squeeze_excite"].build()), "se.onnx")
    np.save("x.npy", torch.randn(64, *CASES["squeeze_excite"].build()[1][0].shape[1:]).numpy())
    cli("profile se.onnx -o device.lut")
    line = "compile se.onnx -o a.onnx --speedup 1.2 --max-drop 100 --sparsity 2:4:all --data x.npy"
    report = json.loads(cli(line, "--lut", "device.lut", "--html", "a.html", "--json"))
    page = opened(browser, "a.html")
    sections = page.locator("section").evaluate_all("all => all.map(section => section.id)")
    assert (
        sections == "groups layers staircases frontier gates rewrites marks barriers notes".split()
    )
    assert page.locator("#rewrites tr").count() == 1 + len(report["rewrites"])
    assert f"{report['speedup']:.2f}x" in page.locator(".tiles").inner_text()
    assert page.locator("#staircases circle.chosen:visible").count() == 1
