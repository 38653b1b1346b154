"""Hydra 1.0 prints errors through a keyword that Python 3.10 removed, which hides them."""

from __future__ import annotations

from types import ModuleType


def show_real_error(module: ModuleType) -> bool:
    import inspect
    import traceback

    if "etype=" not in inspect.getsource(module.run_and_report):
        return False

    # Hydra's trimmed traceback is an imitation that newer Pythons cannot print.
    def print_exception(etype: object, value: BaseException, tb: object) -> None:
        traceback.print_exception(value)

    vars(module)["print_exception"] = print_exception
    return True
