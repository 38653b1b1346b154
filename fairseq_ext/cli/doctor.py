"""`fairseq-ext doctor`: what is installed, whether it works, and how to fix it if not."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata

from .. import compat
from ..compat.changes import is_enabled
from ..compat.faults import CHANGING_NUMBERS, FAULTS
from ..compat.imports import source_has, watcher
from ..compat.older import is_too_old
from ..compat.requirements import absent_packages, old_torch

_PACKAGES = (
    "fairseq-ext",
    "fairseq",
    "torch",
    "numpy",
    "hydra-core",
    "omegaconf",
    "triton",
    "transformers",
)
_REINSTALL = "install fairseq-ext again, as its README says"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def _versions() -> str:
    return ", ".join(
        [f"Python {platform.python_version()}", *(f"{p} {_version(p)}" for p in _PACKAGES)]
    )


def _torch() -> str:
    if problem := old_torch():
        raise RuntimeError(problem)
    return "recent enough"


def _packages() -> str:
    if problem := absent_packages():
        raise RuntimeError(problem)
    return "fairseq, Hydra and omegaconf are there"


def _hook() -> str:
    if "_fairseq_ext_hook" not in sys.modules:
        raise RuntimeError("it did not run, so fairseq's own commands get no repairs")
    return "ran at start-up"


def _switch() -> str:
    if os.environ.get(compat.SWITCH):
        raise RuntimeError(f"{compat.SWITCH}={os.environ[compat.SWITCH]} turns repairs off")
    return "none is turned off"


def _fairseq() -> str:
    fairseq = importlib.import_module("fairseq")
    if is_too_old():
        raise RuntimeError(f"the copy in {fairseq.__path__[0]} is from before February 2021")
    # The main branch has the release's version number, but has dropped this.
    released = source_has(fairseq.modules.transformer_layer, "load_to_BT")
    kind = "the release" if released else "a checkout or a fork"
    return f"{fairseq.__version__}, {kind}, in {fairseq.__path__[0]}"


def _extensions() -> str:
    importlib.import_module("fairseq.data.data_utils_fast")
    return "fairseq's compiled parts load"


def _state_of(repair: str) -> str:
    if not is_enabled(repair):
        return "turned off"
    if repair in watcher().misfits:
        return "left out, as they do not fit this fairseq"
    return "in force" if repair in compat.repairs_in_force() else "not needed here"


def _repairs() -> str:
    for repair in compat.REPAIRS:
        with suppress(ModuleNotFoundError):  # a fork may lack it
            importlib.import_module(repair.modules[0])
    width = max(map(len, FAULTS))
    groups: dict[str, list[str]] = {}
    for name, fault in FAULTS.items():
        mark = "*" if name in CHANGING_NUMBERS else " "
        groups.setdefault(_state_of(name), []).append(f"{mark} {name:{width}}  {fault}")
    lines = ["each is listed with the fault that it mends; * can change a job's numbers"]
    for state in sorted(groups):
        lines += [f"{state}:", *groups[state]]
    return "\n         ".join(lines)


def _patches() -> str:
    from ..adapters.trainer import PATCHES

    width = max(len(patch.target) for patch in PATCHES)
    rows = (f"\n           {x.target:{width}}  {x.stand_in.__doc__}" for x in PATCHES)
    return "these are made once our criterions are imported" + "".join(rows)


def _criterions() -> str:
    from fairseq.criterions import CRITERION_REGISTRY

    own = (
        name
        for name, cls in CRITERION_REGISTRY.items()
        if cls.__module__.startswith("fairseq_ext.") and not hasattr(cls, "fuses")
    )
    return f"{', '.join(own)}, and fused_ before any other's name"


def _devices() -> str:
    import torch
    import torch.distributed as dist

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    backends = [b for b in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(b)]
    return f"{', '.join(['CPU', *gpus])}; ranks can use {', '.join(backends) or 'nothing'}"


def _losses() -> str:
    import torch

    from ..functional import triton_obstacle
    from ..functional._self_check import agrees_with_plain

    device = "cuda" if torch.cuda.is_available() else "cpu"
    obstacle = triton_obstacle(device)
    backends = ["torch"] if obstacle else ["torch", "triton"]
    dtypes = [torch.float32, torch.float16 if device == "cuda" else torch.bfloat16]
    for backend in backends:
        for dtype in dtypes:
            if not agrees_with_plain(device, dtype, backend, tokens=16, vocab=1500):
                raise RuntimeError(f"the {backend} back end is wrong in {dtype} on {device}")
    left_out = f"; triton not checked: {obstacle}" if obstacle else ""
    return f"fused equals plain on {device} with {' and '.join(backends)}{left_out}"


# The name, the check, the checks that it needs, and the fix if its error does not give one.
_CHECKS: tuple[tuple[str, Callable[[], str], tuple[str, ...], str], ...] = (
    ("versions", _versions, (), _REINSTALL),
    ("torch", _torch, (), ""),
    ("packages", _packages, (), ""),
    ("hook", _hook, (), _REINSTALL),
    ("switch", _switch, (), f"unset {compat.SWITCH}"),
    ("fairseq", _fairseq, ("packages",), "mend any problem above; else, install a newer fairseq"),
    (
        "extensions",
        _extensions,
        ("fairseq",),
        "in a checkout of fairseq, run: python setup.py build_ext --inplace. For the release: "
        "pip install --force-reinstall --no-deps --no-cache-dir fairseq==0.12.2",
    ),
    ("repairs", _repairs, ("fairseq",), _REINSTALL),
    ("patches", _patches, ("torch", "fairseq"), _REINSTALL),
    ("criterions", _criterions, ("torch", "fairseq"), _REINSTALL),
    ("devices", _devices, ("torch",), "install a build of torch that suits this machine"),
    (
        "losses",
        _losses,
        ("torch",),
        "do not train with this device and back end; report this output",
    ),
)

# What only some recipes need: the name, the module, and what to do without it.
_OPTIONAL = (
    (
        "torchaudio",
        "torchaudio",
        "That rules out only speech features computed from audio files. To have them, run: "
        "pip install --no-deps torchaudio==VERSION, with the one made for your torch",
    ),
    (
        "libnat",
        "fairseq.libnat",
        "That rules out only the Levenshtein and insertion transformers. To have them, run in a "
        "git checkout of fairseq: pip install --no-deps --no-build-isolation .",
    ),
)


def run(_: argparse.Namespace) -> int:
    failed = []
    for name, check, needs, fix in _CHECKS:
        if lacking := [need for need in needs if need in failed]:
            failed.append(name)
            print(f"skipped  {name}: needs {' and '.join(lacking)}")
            continue
        try:
            print(f"ok       {name}: {check()}", flush=True)
        except Exception as error:  # a broken install can raise anything
            failed.append(name)
            problem = f"{type(error).__name__}: {error}\n         fix: {fix}" if fix else error
            print(f"PROBLEM  {name}: {problem}", flush=True)
    for name, module, consequence in () if "fairseq" in failed else _OPTIONAL:
        try:
            importlib.import_module(module)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            print(f"note     {name} does not load ({reason}). {consequence}")
    # The lists are long enough to push a problem off the screen.
    print(f"These checks did not pass: {', '.join(failed)}." if failed else "All checks passed.")
    return 1 if failed else 0
