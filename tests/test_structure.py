"""What import-linter cannot see."""

import ast
import subprocess
import sys

from tests.ranks import ROOT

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


def test_no_training_library_is_imported():
    code = """
import sys, torch, ddpwatch
model = torch.nn.Linear(2, 2)
ddpwatch.attach(model, torch.optim.SGD(model.parameters()), port=None).detach()
assert not {"deepspeed", "megatron", "torchft", "torchtitan", "trl"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
