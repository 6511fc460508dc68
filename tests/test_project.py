"""The package as a whole: its import rules, its manual, its notebooks and its installation."""

import ast
import doctest
import importlib
import importlib.util
import pkgutil
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import jax
import pytest

import fnet
from fnet import demo

from .support import ROOT, run_python

MODULES = [info.name for info in pkgutil.walk_packages(fnet.__path__, "fnet.") if info.name != "fnet.__main__"]
LEVELS = {
    "layers": 0,
    "version": 0,
    "graph": 1,
    "process": 1,
    "sequences": 2,
    "core": 3,
    "decoding": 3,
    "losses": 3,
    "data": 4,
    "modules": 4,
    "models": 5,
    "weights": 5,
    "inspection": 5,
    "training": 5,
    "testing": 6,
    "demo": 6,
    "cli": 6,
}


def imports_of(name):
    spec = importlib.util.find_spec(name)
    for node in ast.walk(ast.parse(Path(spec.origin).read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
            yield from ((f"{base}.{alias.name}", node.level) for alias in node.names)


@pytest.mark.parametrize("name", MODULES)
def test_imports_run_one_way(name):
    part = name.split(".")[1]
    for imported, dots in imports_of(name):
        top, other = (*imported.split("."), "")[:2]
        if top == "fnet":
            assert LEVELS.get(other, 6) <= LEVELS[part], imported
            assert other != "testing" or part == "testing", imported
        if part == "layers":
            assert dots or top in {"jax", "numpy", "llvmlite", *sys.stdlib_module_names}, imported


def test_importing_changes_and_starts_nothing():
    run_python(
        "-c",
        "import sys, jax, optax\n"
        "before, loaded = dict(jax.config.values), set(sys.modules)\n"
        "import fnet\n"
        "new = set(sys.modules) - loaded\n"
        "assert before.items() <= jax.config.values.items()\n"
        "assert not {'llvmlite', 'sklearn', 'torch', 'pynvml', 'pytest', 'fnet.testing', 'layers'} & new\n"
        "fnet.tune_cpu(devices=3)\n"  # possible only before a backend has started
        "assert len(jax.devices('cpu')) == 3",
    )


def test_tune_cpu_says_when_it_is_too_late():
    with pytest.raises(RuntimeError, match="must be called first"):
        fnet.tune_cpu(devices=5)


def test_docstring_examples():
    with jax.numpy_rank_promotion("allow"):
        results = [doctest.testmod(importlib.import_module(name)) for name in MODULES if not name.endswith("plugin")]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python\n" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    run_python("-c", "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), cwd=tmp_path)


def test_the_reference_names_everything():
    text = (ROOT / "docs/reference.md").read_text()
    names = [name for module in (fnet, fnet.layers, fnet.losses, fnet.models, fnet.testing) for name in module.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


def test_the_demos_texts_share_no_paragraph():
    training, held_out = (text.split("\n") for text in demo.manual_text())
    assert len(held_out) > 100
    assert not set(training) & set(held_out)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed(source, tmp_path):
    def call(*command, cwd=tmp_path):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    copy, environment = tmp_path / "copy", tmp_path / "environment"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        call(sys.executable, "-m", "build", copy)  # an sdist, and the wheel from that
        requirements = [f"{next(copy.glob('dist/*.whl'))}[demo]"]
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy"],
        ):
            call("git", *arguments, cwd=copy)
        requirements = [f"git+{copy.as_uri()}", "scikit-learn"]
    venv.create(environment, with_pip=True)
    call(environment / "bin/pip", "install", *requirements)
    (tmp_path / "layers.py").write_text("raise SystemExit('the user\\'s own layers.py was imported')")
    output = call(
        *([environment / "bin/fnet"] if source == "wheel" else [environment / "bin/python", "-m", "fnet"]), "demo"
    )
    assert float(re.search(r"([\d.]+) bits per character", output)[1]) < 2.0
    assert float(re.search(r"([\d.]+)% accuracy", output)[1]) >= 98
