"""Ship the start-up hook, a `.pth` file at the top of site-packages, which pyproject.toml cannot describe."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = "import nnunet_mambaformer.plugin; nnunet_mambaformer.plugin.register()\n"


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel drops build_lib and packs only what lies in install_lib.
        root = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        # Python reads .pth files in name order, so this runs after the `__editable__` one that makes us importable.
        (root / "nnunet_mambaformer.pth").write_text(HOOK)


setup(cmdclass={"build_py": BuildWithHook})
