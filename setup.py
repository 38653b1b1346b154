"""Puts the start-up hook into site-packages; the rest is in pyproject.toml."""

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK_FILES = ("fairseq_ext_hook.pth", "_fairseq_ext_hook.py")


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel ignores build_lib; install_lib is its root.
        editable_root = self.get_finalized_command("install").install_lib
        root = editable_root if self.editable_mode else self.build_lib
        self.mkpath(root)
        # The module is copied too: reaching it through the editable finder would be slower.
        for name in HOOK_FILES:
            self.copy_file(name, root)


setup(cmdclass={"build_py": BuildWithHook})
