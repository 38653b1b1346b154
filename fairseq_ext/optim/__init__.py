"""`--optimizer fused_adam`: fairseq's Adam on PyTorch's fused kernel."""

from ..compat.older import refuse_if_too_old

refuse_if_too_old()

from ._fused_adam import register  # noqa: E402

register()
