"""The code in the README, the docs, the docstrings and the examples runs."""

import doctest
import importlib
import math
import pkgutil
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import largemargin

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = [
    module.name
    for module in pkgutil.walk_packages(largemargin.__path__, "largemargin.")
    if not module.ispkg
    and ">>>"
    in Path(module.module_finder.path, module.name.split(".")[-1] + ".py").read_text("utf-8")
]


def code_of(page):
    return re.findall(r"(?<!<!-- not run -->\n)```python\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(code_of(page)), encoding="utf-8")

    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)[^)]*\)", page.read_text("utf-8"))

    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", SOURCES)
def test_docstring_examples_hold(name):
    names = {"torch": torch, "math": math, "dataclass": dataclass}

    assert doctest.testmod(importlib.import_module(name), extraglobs=names).failed == 0


def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs/api.py"))

    assert builder["render"]() == builder["PAGE"].read_text("utf-8"), "run docs/api.py"


def test_the_api_reference_has_the_exports_and_no_sphinx_markup():
    page = (ROOT / "docs/api.md").read_text("utf-8")

    assert set(largemargin.__all__) <= set(re.findall(r"^#+ `(?:largemargin\.)?(\w+)`", page, re.M))
    assert re.findall(r":\w+:`.*|.*::$|^ *\.\. \w.*|(?<!`)``(?!`).*", page, re.M) == []


def accuracy_in(output):
    return float(re.search(r"accuracy ([\d.]+)", output)[1])


def run_example(name, *arguments):
    runpy.run_path(str(ROOT / "examples" / name))["main"](*arguments)


def test_the_custom_margin_example_learns(capsys):
    run_example("custom_margin.py")

    assert accuracy_in(capsys.readouterr().out) > 0.9


def test_the_target_curves_example_draws(tmp_path):
    run_example("target_curves.py", tmp_path / "curves.png")

    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_lightning_example_learns_and_resumes(tmp_path, capsys):
    for epochs in (2, 4):
        run_example("lightning_module.py", tmp_path, epochs)
        output = capsys.readouterr().out

    assert "after 92 steps" in output
    assert "Epoch 0" not in output
    assert accuracy_in(output) > 0.9


def test_the_sharded_example_learns_and_resumes_on_fewer_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    for ranks, steps in [(2, 60), (1, 65)]:
        options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command = [*torchrun, *options, ROOT / "examples/sharded.py", tmp_path / "run", str(steps)]
        output = subprocess.check_output(command, text=True, timeout=240)

    assert "steps 60 to 65" in output
    assert accuracy_in(output) > 0.95
