"""Exact, memory-lean training objectives for stock fairseq. Pass this folder as `--user-dir`.

Importing it loads neither torch nor fairseq. The criterions register themselves as soon as
fairseq is there too, whichever of the two is imported first.
"""

import importlib as _importlib
import sys as _sys

# No installer checks this for a bare checkout.
if _sys.version_info < (3, 10):  # noqa: UP036
    raise ImportError("fairseq-ext needs Python 3.10 or later")

from . import compat as _compat
from .compat import requirements as _requirements


def _register(_: object) -> None:
    # A job with a stock criterion may name us as its --user-dir, and must still run.
    if not (problem := _requirements.old_torch()):
        _importlib.import_module(f"{__name__}.criterions")
        _importlib.import_module(f"{__name__}.optim")
    elif f"{__name__}.cli" not in _sys.modules:
        print(f"{problem}, so its criterions are left out", file=_sys.stderr)


_requirements.check_torch_on_import()
_compat.install()
_compat.after_import("fairseq", _register)


def __getattr__(name: str) -> object:
    """`predict` and its `PredictionSummary`, which are imported on first use."""
    if name in ("predict", "PredictionSummary"):
        return getattr(_importlib.import_module(f"{__name__}.tools.classification.predict"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
