"""What import-linter cannot see."""

import ast
import subprocess
import sys

import ddpwatch
from tests.ranks import ROOT, run_ranks
from tests.training import network, sgd

PACKAGE = ROOT / "ddpwatch"


def test_the_logic_imports_without_torch():
    code = """
import importlib, pkgutil, sys
sys.modules["torch"] = None
for name in ("ddpwatch.core", "ddpwatch.verdict", "ddpwatch.exchange.coordinator"):
    for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
        importlib.import_module(f"{name}.{module.name}")
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_each_class_says_what_it_is():
    nodes = (
        node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    )
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def _modules_after_attach(rank):
    ddpwatch.attach(model := network(), sgd(model)).detach()
    return set(sys.modules)


def test_no_training_library_is_imported():
    (rank,) = run_ranks(_modules_after_attach, 1, store=None)
    assert not {"deepspeed", "megatron", "torchft", "torchtitan", "trl"} & rank.value
