"""Imports point one way, and the light parts of the package stay light."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = "keras_sharded_emb"
NUMPY_ONLY = ("tables.partition", "tables.plan")
# A part may import itself and those before it. A module belongs to the longest name it is under.
ORDER = (
    "text",
    "cache",
    "internals",
    *NUMPY_ONLY,
    "kernels",
    "distributed",
    "data",
    "tables",
    "lookup",
    "layers",
    "training",
    "storage",
    "serving",
    "public",
    "__init__",
    # The doctor's trial uses the package as a user would.
    "distributed.self_check",
    "cli",
    "__main__",
)
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / PACKAGE).rglob("*.py"))
}


def is_under(name, parent):
    return f"{name}.".startswith(f"{parent}.")


def imported_names(source, package):
    """Every dotted name that is imported, also in functions, for typing, or by a literal."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            base += filter(None, [node.module])
            yield from (".".join([*base, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__") and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value


IMPORTS = {
    module: set(imported_names(path.read_bytes(), ".".join(path.parent.relative_to(ROOT).parts)))
    for module, path in PATHS.items()
}
GRAPH = {
    module: {
        max((known for known in PATHS if is_under(name, known)), key=len)
        for name in names
        if is_under(name, PACKAGE)
    }
    for module, names in IMPORTS.items()
}


def level(module):
    name = module.partition(".")[2] or "__init__"
    parts = [part for part in ORDER if is_under(name, part)]
    assert parts, f"Give {module} a place in ORDER."
    return ORDER.index(max(parts, key=len))


def importers(*parents):
    return {
        module
        for module, names in IMPORTS.items()
        if any(is_under(name, parent) for name in names for parent in parents)
    }


def test_every_form_of_import_is_seen():
    source = """
import a.b as c
from . import d
def late():
    from ..e import f
    importlib.import_module("g.h")
"""
    assert set(imported_names(source, "top.sub")) == {"a.b", "top.sub.d", "top.e.f", "g.h"}


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())
    assert sorted(order) == sorted(PATHS)


def test_imports_point_one_way():
    backward = [
        f"{module} imports {target}"
        for module, targets in GRAPH.items()
        for target in targets
        if level(target) > level(module)
    ]
    assert not backward


@pytest.mark.parametrize("leaf", NUMPY_ONLY)
def test_the_leaves_need_only_numpy(leaf):
    libraries = {name.partition(".")[0] for name in IMPORTS[f"{PACKAGE}.{leaf}"]}
    assert libraries - sys.stdlib_module_names <= {"numpy", PACKAGE}


def test_only_distributed_imports_horovod():
    assert {module.split(".")[1] for module in importers("horovod")} == {"distributed"}


def test_only_internals_imports_private_modules():
    private = importers("keras.src", "tensorflow.python")
    assert {module.split(".")[1] for module in private} == {"internals"}


def test_the_plan_and_the_file_commands_start_without_tensorflow():
    program = f"""
import sys
import {PACKAGE}.storage.reader, {PACKAGE}.tables.partition, {PACKAGE}.tables.plan
from {PACKAGE}.cli.main import main
assert main("plan --ranks 64 --table items 1e9 64 1".split()) == 0
print(sorted({{"tensorflow", "keras", "horovod"}} & sys.modules.keys()))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert result.stdout.endswith("\n[]\n"), result.stdout + result.stderr
