"""Imports point one way, and what is meant as an example uses only what a user may."""

import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import tff_fl

ROOT = Path(__file__).parents[1]
# A package may import those of later rows.
ROWS = [
    {"testing"},
    {"training"},
    {"algorithms"},
    {"rules", "samplers", "evaluation"},
    {"rounds"},
    {"slicing.slicers"},
    {"aggregators", "stores", "client"},
    {"models", "metrics"},
    {"slicing"},
    {"data", "keras_3", "runtime", "schedules", "selections", "train_layers"},
    {"_internal"},
]


def imports(tree):
    """Each as the dotted name, the name that it binds, and what that name then stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            for each in node.names:
                name = f"{node.module}.{each.name}"
                yield name, each.asname or each.name, name
        elif isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.split(".")[0]
                yield each.name, each.asname or top, each.name if each.asname else top


def is_public(dotted):
    top, *parts = dotted.split(".")
    if top != "tff_fl":
        return top != "experiments"
    owner = tff_fl
    for part in parts:
        if not inspect.ismodule(owner):
            break
        if part not in getattr(owner, "__all__", ()):
            return False
        owner = getattr(owner, part)
    return True


def private_names(source):
    tree = ast.parse(source)
    reached = {name for name, _, _ in imports(tree)}
    bound = {alias: meaning for _, alias, meaning in imports(tree)}
    hidden = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            first, _, rest = text.partition(".")
            if first in bound:
                reached.add(f"{bound[first]}.{rest}")
            is_own = ast.unparse(node.value) in ("self", "super()")
            if node.attr[0] == "_" and node.attr not in ("_replace", "__name__") and not is_own:
                hidden.add(text)
    return hidden | {name for name in reached if not is_public(name)}


@pytest.mark.parametrize(
    "folder",
    ["tff_fl/rules", "tff_fl/selections", "tff_fl/samplers", "tff_fl/aggregators", "examples"],
)
def test_only_public_names_are_used(folder):
    files = sorted(file for file in (ROOT / folder).rglob("*.py") if file.name != "base.py")
    own = folder.replace("/", ".") + "."
    found = {
        f"{file.name}: {name}"
        for file in files
        for name in private_names(file.read_text())
        if not (file.name == "__init__.py" and name.startswith(own))
    }
    assert len(files) > 1 and found == set()


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("import tff_fl\ntff_fl.rounds.Update._replace, tff_fl.Rule.name, self._mine", set()),
        ("from tff_fl.client.rule import Rule", {"tff_fl.client.rule.Rule"}),
        ("def f():\n    from tff_fl._internal import seeds", {"tff_fl._internal.seeds"}),
        ("import tff_fl.client", {"tff_fl.client"}),
        ("import tff_fl as t\nt.rounds.select", {"tff_fl.rounds.select"}),
        ("from tff_fl import rounds\nrounds.tracing", {"tff_fl.rounds.tracing"}),
        ("from experiments import emnist", {"experiments.emnist"}),
        ("client._visit.model", {"client._visit"}),
    ],
)
def test_private_names_are_told_from_public_ones(source, private):
    assert private_names(source) == private


MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "tff_fl").rglob("*.py")
}


def modules_imported_by(file):
    """Those of tff_fl, less the ones that only annotations need."""
    tree = ast.parse(file.read_text())
    tree.body = [x for x in tree.body if ast.unparse(getattr(x, "test", x)) != "TYPE_CHECKING"]
    for name, _, _ in imports(tree):
        assert name.split(".")[0] != "experiments"
        parent, _, last = name.rpartition(".")
        if parent == "tff_fl" and name not in MODULES:
            yield inspect.getmodule(getattr(tff_fl, last)).__name__
        elif name.startswith("tff_fl."):
            yield name if name in MODULES else parent


def test_imports_point_one_way():
    row_of = {f"tff_fl.{package}": at for at, row in enumerate(ROWS) for package in row}

    def package_of(module):
        return max((each for each in row_of if f"{module}.".startswith(f"{each}.")), key=len)

    pairs = [
        (module, package_of(module), package_of(imported))
        for module, file in MODULES.items()
        for imported in modules_imported_by(file)
        if module != "tff_fl"
    ]
    wrong = {(name, to) for name, own, to in pairs if to != own and row_of[to] <= row_of[own]}
    assert wrong == {("tff_fl._internal.start_up", "tff_fl.runtime")}  # It sees TFF's import.


def test_no_modules_import_each_other_in_a_circle():
    # A package's `__init__` only gathers names, and its own modules may use those as users do.
    graph = {
        module: [each for each in modules_imported_by(file) if not module.startswith(f"{each}.")]
        for module, file in MODULES.items()
    }
    graph["tff_fl._internal.start_up"] = []
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_reading_data_starts_no_tensorflow():
    script = "import sys, tff_fl; tff_fl.data.load('digits'); print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"


@pytest.mark.slow
def test_slicing_starts_no_tff():
    script = "import sys, tff_fl.slicing; print('tensorflow_federated' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
