"""Start-up hook: switches on `fairseq_ext.compat` when a process imports fairseq or hydra.

`fairseq_ext_hook.pth` runs this in every Python process of the environment, so it imports nothing
that is not loaded already. FAIRSEQ_EXT_NO_REPAIRS=1 turns it off.
"""

import os
import sys

# `--user-dir` refuses a package that is already imported from another path, so the repairs are
# loaded under a name of their own and `fairseq_ext` stays unimported.
_ALIAS = "_fairseq_ext_compat"


def _load_repairs() -> None:
    from importlib import util

    package = util.find_spec("fairseq_ext")
    if package is None or package.origin is None:
        return
    source = os.path.join(os.path.dirname(package.origin), "compat", "__init__.py")
    spec = util.spec_from_file_location(_ALIAS, source)
    if spec is not None and spec.loader is not None:
        compat = sys.modules[_ALIAS] = util.module_from_spec(spec)
        spec.loader.exec_module(compat)
        compat.install()


class _Trigger:
    fired = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if self.fired:
            return None
        if name.partition(".")[0] not in ("fairseq", "hydra"):
            # A finder that came later could load hydra unseen; pytest's does, as a plug-in.
            finders: list = sys.meta_path
            if finders[0] is not self and self in finders:
                finders.insert(0, finders.pop(finders.index(self)))
            return None
        from importlib import util

        self.fired = True
        _load_repairs()
        return util.find_spec(name)


if os.environ.get("FAIRSEQ_EXT_NO_REPAIRS") not in ("1", "all"):
    sys.meta_path.insert(0, _Trigger())  # type: ignore[arg-type]
