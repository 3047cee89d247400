"""What importing loads, and what happens where an optional package is missing or broken."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# From the bottom up: a part imports only from the lines above its own.
LAYERS = [
    "attnzoo.suggest attnzoo.seeding attnzoo.devices attnzoo.folders",
    "attnzoo.dispatch attnzoo.registry",
    "attnzoo.ops",
    "attnzoo.counting attnzoo.symmetry",
    "attnzoo.blocks",
    "attnzoo.fusion",
    "attnzoo.backends",
    "attnzoo.hosts attnzoo.testing attnzoo.channels_first attnzoo.attention_maps",
    "restorers.files restorers.terminal restorers.devices restorers.shipped",
    "restorers.host_state restorers.losses",
    "restorers.cuda_graphs",
    "restorers.acceleration restorers.configs restorers.spreadsheets restorers.user_blocks",
    "restorers.data",
    "restorers.metrics",
    "restorers.tasks",
    "restorers.models",
    "restorers.restoring restorers.exporting restorers.diagnostics",
    "restorers.evaluation",
    "restorers.training",
    "restorers.ablation restorers.checkup",
    "restorers.cli",
    "restorers.__main__",
    "benchmarks",
]


def _run(code, first_on_path=ROOT):
    path = os.pathsep.join([str(first_on_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def _imports(file):
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _part(module):
    return "benchmarks" if module.startswith("benchmarks") else ".".join(module.split(".")[:2])


def test_imports_run_one_way():
    height = {part: n for n, line in enumerate(LAYERS) for part in line.split()}
    found = {
        (_part(".".join(file.relative_to(ROOT).with_suffix("").parts)), _part(name))
        for package in ("attnzoo", "restorers")
        for file in (ROOT / package).rglob("*.py")
        if file != ROOT / package / "__init__.py"
        for name in _imports(file)
        if _part(name) in height
    }
    assert ("attnzoo.blocks", "attnzoo.ops") in found
    assert [(a, b) for a, b in found if a != b and height[a] <= height[b]] == []


def test_importing_attnzoo_loads_nothing_beyond_torch():
    loaded = _run(
        "import sys, torch; before = set(sys.modules); import attnzoo\n"
        "print(*set(sys.modules) - before)"
    ).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"attnzoo"}


def test_a_broken_natten_and_a_missing_xformers_cost_nothing(tmp_path):
    (tmp_path / "natten.py").write_text("raise OSError('undefined symbol: na2d')")
    code = """
import sys
sys.modules["xformers"] = None
import torch, attnzoo
x = torch.randn(1, 6, 7, 8)
for name in attnzoo.names():
    attnzoo.build(name, dim=8)(x).sum().backward()
for backend in ("natten", "xformers"):
    try:
        with attnzoo.use_backend(backend):
            attnzoo.build("sliding", dim=8)(x)
    except RuntimeError as error:
        assert attnzoo.backend_status("cpu")[backend] in str(error)
        print(error)
"""
    natten, xformers = _run(code, tmp_path).splitlines()
    assert "the natten backend" in natten and "OSError: undefined symbol: na2d" in natten
    assert "the xformers backend" in xformers and "ModuleNotFoundError" in xformers
