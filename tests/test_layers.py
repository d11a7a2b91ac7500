"""Imports point one way: cli, the stages, runtime, the shared files."""

import ast

from tests.support import ROOT

LEVELS = {"cli": 3, "runtime": 1} | dict.fromkeys(
    ["sources", "export", "engine", "measure", "accuracy", "report", "detect", "doctor", "fleet", "triton"], 2
)


def imports():
    for path in (ROOT / "toolkit").rglob("*.py"):
        own = path.relative_to(ROOT / "toolkit").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((own, f"{node.module}.{name.name}".split(".")) for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((own, name.name.split(".")) for name in node.names)


def test_nothing_imports_from_a_higher_layer():
    inner = [(own, used) for own, used in imports() if used[0] == "toolkit" and not own[0].startswith("__")]
    assert len(inner) > 100
    assert [(own, used) for own, used in inner if LEVELS.get(used[1], 0) > LEVELS.get(own[0], 0)] == []


def test_only_the_torch_backend_of_the_runtime_imports_torch():
    assert {own[1] for own, used in imports() if own[0] == "runtime" and used[0] == "torch"} == {
        "torch_backend",
        "torch_program",
    }
