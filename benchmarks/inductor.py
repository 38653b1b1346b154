"""What a compiled block would move on a GPU, read from the Triton source that Inductor writes.

Each load and store in a loop over the classes is charged, so a row that is read again counts again.
Its instructions are not: the kernel is taken to reach the memory's bandwidth.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fairseq_ext.functional._engine import Block, blocks


class _Written(BaseException):
    """Past the compiler's own handlers, since nothing here could build or run that source."""


def _source(block: Block) -> str:
    from torch._inductor import config, ir
    from torch._inductor.graph import GraphLowering

    def stop(graph: Any) -> None:
        raise _Written(graph.codegen()[0].value)

    def on_cpu(tensors: Any) -> list[Tensor]:
        return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in tensors]

    block = block._replace(inputs=on_cpu(block.inputs), upstream=on_cpu(block.upstream))
    torch._dynamo.reset()
    with (
        config.patch(cpu_backend="triton", force_disable_caches=True),
        # For a CPU alone it stores each exponential that is used twice.
        patch.object(ir, "is_cpu", lambda _: False),
        patch.object(GraphLowering, "compile_to_module", stop),
        patch("torch.utils._triton.triton_hash_with_backend", str),
    ):
        try:
            blocks._call(
                torch.compile(blocks._traced, fullgraph=True, options=blocks._OPTIONS), block
            )
        except _Written as written:
            return str(written)
    raise AssertionError("Inductor wrote nothing")


def _bytes_per_logit(kernel: str, logits: int) -> int:
    bits = {name: int(n) for name, n in re.findall(r"'(\w+)': '\*[a-z]+(\d+)'", kernel)}
    is_pointwise = "r0_numel" not in kernel
    if is_pointwise and int(re.findall(r"size_hints={'x': (\d+)", kernel)[0]) < logits:
        return 0
    accesses = re.findall(r"tl\.(?:load|store)\((\w+) \+ \((.*?)\), ", kernel)
    return sum(max(1, bits[x] // 8) for x, place in accesses if is_pointwise or "r0_" in place)


def _compile(counter: Any, block: Block) -> Any:
    height, width = block.inputs[block.logits[0]].shape
    with _disable_current_modes():
        source = _source(block)
    kernels = source.split("async_compile.triton(")[1:]
    moved = sum(_bytes_per_logit(kernel, height * width) for kernel in kernels)
    matrices = re.findall(rf"empty_strided_cpu\(\(s\d+, {width}\), .*torch\.(\w+)\)", source)
    allocated = sum(getattr(torch, dtype).itemsize for dtype in matrices)

    def run(function: Any, inputs: Any, wanted: Any, upstream: Any) -> Any:
        logits = inputs[block.logits[0]].numel()
        counter.cost.bytes += moved * logits
        counter.cost.launches += len(kernels)
        torch.empty(allocated * logits, dtype=torch.uint8, device="meta")  # for the peak
        with _disable_current_modes():
            results = blocks._eager(Block(function, inputs, block.logits, wanted, upstream))
        return [[torch.empty_like(x) for x in part] for part in results]

    return run


@contextmanager
def counted_blocks(counter: Any) -> Iterator[None]:
    compile_block = partial(_compile, counter)
    with patch.multiple(blocks, _COMPILED_DEVICE="meta", _compile=compile_block, _compiled={}):
        yield
