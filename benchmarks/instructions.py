"""What a kernel's loop asks of a GPU's cores, counted in its compiled code. It needs no GPU."""

from __future__ import annotations

import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from multiprocessing.pool import Pool
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor

from fairseq_ext.functional._triton import launchers


class Gpu(NamedTuple):
    capability: int
    clocks_per_second: float
    """Of all its multiprocessors together."""
    bytes_per_second: float
    fp32_per_clock: int


# The SXM cards with 80 GB, at four fifths of their memory's peak.
H100, A100 = Gpu(90, 132 * 1.755e9, 2.7e12, 128), Gpu(80, 108 * 1.41e9, 1.64e12, 64)
_ISSUED_PER_CLOCK, _SPECIAL_PER_CLOCK, _LOGIC_PER_CLOCK = 128, 16, 64
_UNITS = {
    "special": r"MUFU",
    "fp32": r"FADD|FMUL|FFMA|HADD2\.F32|IMAD",
    "logic": r"FMNMX|FSEL|SEL|[FI]SETP|IADD3|LOP3|PLOP3|PRMT|SHF|LEA|MOV|F2FP",
}


class Loop(NamedTuple):
    """Instructions for each logit that it reads: all of them, and those of each kind of unit."""

    instructions: float
    special: float
    fp32: float
    logic: float

    def seconds(self, gpu: Gpu) -> float:
        """Per logit, on whichever unit is busiest."""
        rates = (_ISSUED_PER_CLOCK, _SPECIAL_PER_CLOCK, gpu.fp32_per_clock, _LOGIC_PER_CLOCK)
        return max(n / rate for n, rate in zip(self, rates, strict=True)) / gpu.clocks_per_second


def count_loop(sass: str, logits_per_load: int) -> Loop:
    """Of the loop that reads the most. The compiler may have unrolled it."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([^;]+);", sass)
    code = {int(address, 16): text for address, text in lines}
    loops = [
        [text for address, text in code.items() if int(target[1], 16) <= address <= end]
        for end, branch in code.items()
        if (target := re.match(r"BRA.* 0x(\w+)", branch))
    ]

    def matches(body: Sequence[str], pattern: str) -> int:
        return sum(bool(re.match(pattern, text)) for text in body)

    body = max(loops, key=lambda body: matches(body, r"LDG\S*\.128"))
    logits = matches(body, r"LDG\S*\.128") * logits_per_load
    return Loop(*(matches(body, pattern) / logits for pattern in ("", *_UNITS.values())))


def compile_in_place_of_launches(capability: int | str) -> dict[str, Any]:
    """From now on a launch only compiles, as it would on that GPU, into the dict that is returned.

    A name such as "gfx942" is one of AMD's. Triton must have been imported without its interpreter.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    kind, lanes = ("hip", 64) if isinstance(capability, str) else ("cuda", 32)

    class Offline:
        get_current_device = get_current_stream = staticmethod(lambda *_: capability)
        get_current_target = staticmethod(lambda: GPUTarget(kind, capability, lanes))

    def compile_only(kernel: Any, grid: Any) -> Any:
        def launch(*arguments: Any, **options: Any) -> None:
            binary = kernel.warmup(*arguments, grid=grid, **options)
            compiled[binary.hash] = binary

        return launch

    compiled: dict[str, Any] = {}
    triton.runtime.driver.set_active(Offline())
    triton.JITFunction.__getitem__ = compile_only
    return compiled


def dump(binary: Any, option: str) -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        tool = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.check_output(tool, text=True, stderr=subprocess.PIPE)


def _compile(gpu: Gpu, name: str, arguments: Sequence[Any], settings: Mapping[str, Any]) -> Loop:
    compiled = compile_in_place_of_launches(gpu.capability)
    launchers._launch(name, 1, *arguments, **settings)
    (binary,) = compiled.values()
    return count_loop(dump(binary, "-sass"), 16 // arguments[0].itemsize)


@cache
def _compiler() -> Pool:
    """A process of its own, since Triton either interprets or compiles."""
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        return multiprocessing.get_context("spawn").Pool(1)


_loops: dict[Any, Loop] = {}


def loop_of(gpu: Gpu, name: str, arguments: Sequence[Any], settings: Mapping[str, Any]) -> Loop:
    """Of the kernel that `launchers._launch` would run for these arguments, on the CPU."""
    key = (gpu, name, *settings.items(), *(x.dtype for x in arguments if isinstance(x, Tensor)))
    if key not in _loops:
        _loops[key] = _compiler().apply(_compile, (gpu, name, arguments, settings))
    return _loops[key]
