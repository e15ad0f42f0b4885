"""Install the project in each way that users do, into an environment that shares only this one's dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nnunetv2
import pytest

from nnunet_mambaformer import plugin

PROJECT = Path(__file__).parents[2]
FIND_TRAINER_SCRIPT = """
import sys, nnunetv2
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
print(sys.modules[find("nnUNetTrainerMambaFormer3D").__module__].__file__, nnunetv2.__file__, sep="\\n")
"""


def run_checked(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, directory):
        venv.create(directory)
        self.directory, self.python = directory, directory / "bin" / "python"
        self.variables = {
            name: value for name, value in os.environ.items() if name not in (plugin.SEARCH_PATH_VARIABLE, "PYTHONPATH")
        }
        self.packages = Path(self.run_python("-c", "import site; print(site.getsitepackages()[0])").strip())
        # A directory named in a .pth file is searched, but its own .pth files, ours among them, are not run.
        (self.packages / "zz-dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run_python(self, *arguments):
        return run_checked(self.python, "-B", *arguments, env=self.variables, cwd=self.directory)

    def pip_install(self, *arguments):
        self.run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "-I", *arguments)

    def list_files(self):
        return set(self.directory.rglob("*"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the project's package."""
    directory = tmp_path_factory.mktemp("source")
    shutil.copytree(PROJECT / "nnunet_mambaformer", directory / "nnunet_mambaformer", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, directory)
    git = ("git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run_checked(*git, *arguments)
    return directory


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    directory = tmp_path_factory.mktemp("dist")
    run_checked(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, source)
    return directory


@pytest.mark.parametrize("method", ["sdist", "git", "editable"])
def test_each_method_installs_the_hook_and_uninstalls_cleanly(method, source, dist, tmp_path):
    environment = Environment(tmp_path)
    before = environment.list_files()
    methods = {"sdist": [*dist.glob("*.tar.gz")], "git": [f"git+{source.as_uri()}"], "editable": ["-e", source]}
    environment.pip_install(*methods[method])
    print_variable = f"import os; print(os.environ.get({plugin.SEARCH_PATH_VARIABLE!r}))"
    root = source if method == "editable" else environment.packages
    assert Path(environment.run_python("-c", print_variable).strip()) == root / "nnunet_mambaformer/plugin/trainers"
    assert len(list((root / "nnunet_mambaformer/plugin/trainers").glob("*.py"))) == 1
    environment.run_python("-m", "pip", "uninstall", "-y", "nnunet-mambaformer")
    assert environment.list_files() == before
    assert environment.run_python("-c", print_variable).strip() == "None"


def test_the_wheel_works_beside_an_editable_nnunet_and_uninstalls_cleanly(dist, tmp_path):
    environment = Environment(tmp_path / "venv")
    checkout = tmp_path / "nnUNet" / "nnunetv2"
    shutil.copytree(nnunetv2.__path__[0], checkout)
    (environment.packages / "editable-nnunet.pth").write_text(str(checkout.parent))
    before = environment.list_files()
    environment.pip_install(*dist.glob("*.whl"))

    trainer, framework = environment.run_python("-c", FIND_TRAINER_SCRIPT).splitlines()[-2:]
    assert Path(trainer).is_relative_to(environment.packages)
    assert Path(framework).parent == checkout
    templates = {path.relative_to(PROJECT) for path in PROJECT.glob("nnunet_mambaformer/**/templates/*")}
    assert templates and all((environment.packages / path).exists() for path in templates)

    # Compiled kernels go to the user's cache, so that a read-only install has one too.
    environment.variables.pop("NUMBA_CACHE_DIR", None)
    environment.variables["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    installed = environment.list_files()
    environment.run_python("-c", "from nnunet_mambaformer import ops; assert ops.chosen_backend('cpu') == 'numba'")
    assert environment.list_files() == installed
    assert list((tmp_path / "cache").rglob("scan.forward*.nbi"))

    environment.run_python("-m", "pip", "uninstall", "-y", "nnunet-mambaformer")
    assert environment.list_files() == before


def test_the_hook_keeps_the_users_directories_first_and_adds_itself_once(monkeypatch):
    monkeypatch.setenv(plugin.SEARCH_PATH_VARIABLE, os.pathsep.join(["/first", "/second"]))
    plugin.register()
    plugin.register()
    assert os.environ[plugin.SEARCH_PATH_VARIABLE].split(os.pathsep) == ["/first", "/second", plugin.TRAINER_DIRECTORY]


def test_the_hook_and_the_help_import_no_large_package():
    script = (
        "import sys; from nnunet_mambaformer.cli import main; main(['--help'], standalone_mode=False); "
        "print({'torch', 'numpy', 'nnunetv2', 'pydantic'} & set(sys.modules))"
    )
    assert run_checked(sys.executable, "-c", script).splitlines()[-1] == "set()"
