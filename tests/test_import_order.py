"""The package's layers, as docs/contributing.md lists them. Imports inside functions count too."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import nnunet_mambaformer

PACKAGE = "nnunet_mambaformer"
PACKAGE_DIRECTORY = Path(nnunet_mambaformer.__file__).parent
# A subpackage or top-level module imports only from earlier layers. Those on one layer do not import each other.
LAYERS = [
    "errors",
    "resources",
    "utils",
    "nnunet_compat",
    "imaging",
    "formats",
    "brats",
    "datasets",
    "preparation",
    "ops",
    "network",
    "model",
    "training evaluation inference",
    "execution",
    "study",
    "plugin",
    "smoke_test",
    "diagnostics",
    "cli",
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
TORCH_FREE = ["errors", "resources", "utils", "imaging", "formats", "brats", "datasets", "evaluation", "execution"]
# These may import torch inside a function, or in a worker process.
TORCH_FREE_ON_IMPORT = ["nnunet_compat", "preparation", "study.run", "study.demo", "diagnostics", "cli"]


def get_module_name(path):
    return ".".join([PACKAGE, *path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts]).removesuffix(".__init__")


def is_within(module, parent):
    return module == parent or module.startswith(f"{parent}.")


def list_imports(path):
    """Yield the dotted name of everything that the file imports: `from a import b` gives "a.b"."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), get_module_name(path.with_stem("__init__")))
            yield from (f"{module}.{alias.name}" for alias in node.names)


MODULES = {get_module_name(path): sorted(list_imports(path)) for path in PACKAGE_DIRECTORY.rglob("*.py")}


def find_imports(importer, imported):
    """List the imports of `imported`, or of anything in it, by any module in `importer`."""
    return [
        f"{module} imports {name}"
        for module, names in MODULES.items()
        for name in names
        if is_within(module, importer) and is_within(name, imported)
    ]


def test_every_subpackage_has_a_layer():
    assert {module.split(".")[1] for module in MODULES if module != PACKAGE} == set(LAYER_INDEX)


@pytest.mark.parametrize("importer", LAYER_INDEX)
def test_a_subpackage_imports_only_from_earlier_layers(importer):
    # The lazy exports are forbidden too, since they would hide an import of a later layer.
    forbidden = [name for name, index in LAYER_INDEX.items() if index >= LAYER_INDEX[importer] and name != importer]
    forbidden += nnunet_mambaformer.__all__
    assert [line for name in forbidden for line in find_imports(f"{PACKAGE}.{importer}", f"{PACKAGE}.{name}")] == []


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        (PACKAGE, "unittest"),
        (f"{PACKAGE}.network", "nnunetv2"),
        (f"{PACKAGE}.network", "numba"),
        (f"{PACKAGE}.network", f"{PACKAGE}.ops.cpu"),
        (f"{PACKAGE}.network", f"{PACKAGE}.ops.triton"),
        *((f"{PACKAGE}.{name}", "torch") for name in TORCH_FREE),
    ],
)
def test_a_forbidden_import_is_absent(importer, imported):
    assert find_imports(importer, imported) == []


def test_the_torch_free_modules_do_not_load_torch_indirectly():
    parents = [f"{PACKAGE}.{name}" for name in TORCH_FREE + TORCH_FREE_ON_IMPORT]
    modules = [
        name for name in MODULES if any(is_within(name, parent) for parent in parents) and "__main__" not in name
    ]
    script = (
        "import importlib, sys\n"
        "for name in sys.argv[1:]:\n"
        "    importlib.import_module(name)\n"
        "    assert 'torch' not in sys.modules, f'{name} loads torch'\n"
    )
    result = subprocess.run([sys.executable, "-c", script, *modules], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_public_export_resolves_and_no_submodule_shadows_one():
    assert set(nnunet_mambaformer.__all__).isdisjoint(LAYER_INDEX)
    for name in nnunet_mambaformer.__all__:
        assert getattr(nnunet_mambaformer, name).__name__ == name
