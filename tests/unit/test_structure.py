"""The rules of CONTRIBUTING.md: folders, imports, tables, names, and where tricks live."""

import ast
import collections
import graphlib
import re
import subprocess
import sys

from support.paths import ROOT

import keras_sharded_emb as kse

PACKAGE = "keras_sharded_emb"
# A folder may import itself and those before it. The page's table is the list.
PAGE = (ROOT / "CONTRIBUTING.md").read_text()
FOLDERS = re.findall(r"^\| `(\w+)/` \|", PAGE.partition("## Tests")[0], re.MULTILINE)
HELPERS = ("text", "cache", "background", "profiling", "keywords", "quiet")
ORDER = (*HELPERS, *FOLDERS[:-1], "public", "__init__", FOLDERS[-1], "__main__")
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / PACKAGE).rglob("*.py"))
}
TREES = {module: ast.parse(path.read_bytes()) for module, path in PATHS.items()}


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
    return ORDER.index(folder_of(module))


def folder_of(module):
    return [*module.split("."), "__init__"][1]


def nodes(kind):
    """Each node of this kind in the package, with its module."""
    return [
        (name, x) for name, tree in TREES.items() for x in ast.walk(tree) if isinstance(x, kind)
    ]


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


def test_the_page_names_only_modules_that_exist():
    named = set(re.findall(r"`(\w+/[\w/]+\.py)`", PAGE))
    roots = (ROOT / PACKAGE, ROOT)
    assert len(named) > 50
    assert not [name for name in named if not any((root / name).exists() for root in roots)]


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


def test_the_formats_need_no_framework():
    names = {x for module, own in IMPORTS.items() if folder_of(module) == "format" for x in own}
    libraries = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    assert libraries <= {"numpy", "ml_dtypes", "msgspec", "isal", "obstore", "pyarrow", PACKAGE}


def test_a_class_name_has_one_meaning():
    counts = collections.Counter(node.name for _, node in nodes(ast.ClassDef))
    assert not [name for name, count in counts.items() if count > 1]


def test_only_tables_writes_a_local_tables_fields():
    targets = nodes(ast.Attribute | ast.Subscript)
    writes = [(name, x.value) for name, x in targets if not isinstance(x.ctx, ast.Load)]
    owners = {(name, ast.unparse(owner)) for name, owner in writes if ".tables." not in name}
    on_a_table = re.compile(r"(^|[._])local_table(\.\w+)*$|^local_tables\[")
    assert not [(name, owner) for name, owner in owners if on_a_table.search(owner)]


def test_a_lookup_never_asks_which_kind_of_table_it_has():
    kinds = re.compile(
        r"DynamicTable|FixedTable|\.(input_dim|kind|keyed|candidates|rows_are_weights)\b"
    )
    lookups = [module for module in PATHS if ".lookup." in module]
    assert not [module for module in lookups if kinds.search(PATHS[module].read_text())]


def test_only_public_calls_find_the_job_for_themselves():
    finders = {
        module.partition(".")[2] for module in importers(f"{PACKAGE}.distributed.job.current_job")
    }
    public = {getattr(kse, name).__module__.partition(".")[2] for name in kse.__all__}
    # The base class of the public layers, the state behind a distributed model's methods, and
    # the public functions of kse.data.
    assert finders - public == {"embedding.layers.base", "training.loop.runner", "data.readers"}


def test_only_compat_reaches_for_what_is_private():
    private = {
        (name, node.attr)
        for name, node in nodes(ast.Attribute)
        if re.fullmatch(
            r"_[a-z]\w*|__(class|setattr|code|closure)__|f_(locals|back|code)", node.attr
        )
        and ast.unparse(node.value) not in ("self", "super()")
        and folder_of(name) != "compat"
    }
    # A named tuple's, and the end of a process.
    assert {attr for _, attr in private} == {"_replace", "_exit"}
    assert {folder_of(module) for module in importers("gc")} == {"compat"}


def calls_of(name):
    """The module of each call of a function or class of this name."""
    return [module for module, x in nodes(ast.Call) if ast.unparse(x.func).split(".")[-1] == name]


def test_there_are_few_context_variables():
    assert sorted(module.rpartition(".")[2] for module in calls_of("ContextVar")) == [
        "fusion",
        "interception",
        "patches",
        "running_step",
    ]


def test_every_patch_is_in_the_list_and_in_use():
    listing = f"{PACKAGE}.compat.patch_list"
    assert set(calls_of("Patch")) == {listing}
    listed = set(re.findall(r"^(\w+) = Patch\(", PATHS[listing].read_text(), re.MULTILINE))
    others = "".join(path.read_text() for module, path in PATHS.items() if module != listing)
    assert listed <= set(re.findall(r"\w+", others))
    assigned = [ast.unparse(x) for _, x in nodes(ast.Attribute) if isinstance(x.ctx, ast.Store)]
    assert not [name for name in assigned if name.startswith(("keras.", "tf.", "hvd."))]


def test_only_the_storage_classes_ask_whether_a_location_is_a_folder_or_a_bucket():
    kinds = re.compile(
        r"\b(ObjectUrl|Path|(Local|Bucket)SavePath|(Folder|Bucket)(Storage|Replacement))\b"
    )
    asking = {
        module.removeprefix(f"{PACKAGE}.")
        for module, call in nodes(ast.Call)
        if ast.unparse(call.func) == "isinstance" and kinds.search(ast.unparse(call.args[1]))
    }
    # `pretrained` tells a file from an array or a layer.
    outside = {module for module in asking if not module.startswith("format.storage.")}
    assert outside == {"format.locations", "saving.checkpoint.pretrained"}
    inner = [f"{PACKAGE}.format.{x}" for x in ("storage.bucket", "storage.folder", "objects.url")]
    users = {module.removeprefix(f"{PACKAGE}.") for module in importers(*inner)}
    assert {x for x in users if not x.startswith("format.storage.")} == {"format.locations"}


def test_only_distributed_imports_horovod():
    assert {module.split(".")[1] for module in importers("horovod")} == {"distributed"}


def test_only_compat_imports_private_modules():
    private = importers("keras.src", "tensorflow.python")
    assert {module.split(".")[1] for module in private} == {"compat"}


def test_the_plan_and_the_file_commands_start_without_tensorflow():
    program = f"""
import sys
import {PACKAGE}.format.dump.reader
import {PACKAGE}.format.conversion.conversion
import {PACKAGE}.format.specs.plan
from {PACKAGE}.cli.main import main
assert main("plan --ranks 64 --table items 1e9 64 1".split()) == 0
slow = {{"tensorflow", "keras", "horovod", "pyarrow", "obstore", "ml_dtypes"}}
print(sorted(slow & sys.modules.keys()))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert result.stdout.endswith("\n[]\n"), result.stdout + result.stderr
