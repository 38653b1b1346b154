"""Running someone else's code with the model's logits deferred."""

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from torch import nn

from ..adapters.heads import NO_PROJECTION, HeadFinder, HeadReport
from ..adapters.model import direct_gelu, inside_forward, replaced, unwrap
from ..adapters.speech import HubertHeads
from ._stock_loss import three_products

# Below this, a head that is of no dictionary's size is a length predictor or the like.
_FEWEST_CLASSES = 1000


class Deferring:
    """What one criterion knows of the models that it has been given."""

    def __init__(self, criterion: Any, task: Any) -> None:
        self.criterion, self._task = criterion, task
        self._finder, self._report = HeadFinder(task, _FEWEST_CLASSES), HeadReport()
        self._speech, self._threads = HubertHeads(), set[int]()
        self.is_on = True

    def __reduce__(self) -> Any:
        return Deferring, (self.criterion, self._task)

    @property
    def is_running(self) -> bool:
        """Whether the criterion is calling one of its own methods."""
        return get_ident() in self._threads

    def as_forward(self, model: Any, call: Callable[[], Any]) -> Any:
        """Inside the data-parallel wrapper, which would build the logits that came out of it."""

        def inside(inner: Any) -> Any:
            with replaced(model, **({} if inner is model else {"forward": inner})):
                return self.run(inner, call, must_find=True)

        return inside_forward(model, {}, inside) if isinstance(model, nn.Module) else call()

    def method(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A task may call one in place of `forward`, and it may start the backward pass itself."""
        return self.run(model, partial(method, model, *args, **kwargs))

    def run(self, model: Any, call: Callable[[], Any], must_find: bool = False) -> Any:
        if self.is_running or not isinstance(model, nn.Module):
            return call()
        model = unwrap(model)
        self._threads.add(get_ident())
        try:
            if not self.is_on:
                return call()
            with (
                direct_gelu(model),
                three_products(),
                self._speech.lean(model) as is_speech,
                self._finder.deferring(model) as deferrals,
            ):
                result = call()
        finally:
            self._threads.remove(get_ident())
        heads = self._finder.heads(model, deferrals)
        # A head that is built in one of its passes is not fused.
        built = {head.site for head in heads if head.built_by}
        for head in (head for head in heads if head.built_by or head.site not in built):
            self._report.say(model, None, head, self.criterion)
        if must_find and not (heads or is_speech or self._finder.is_pausing(model)):
            self._report.say(model, NO_PROJECTION)
        return result
