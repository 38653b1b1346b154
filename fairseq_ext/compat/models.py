"""Repairs to fairseq's models and layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from .imports import lent, source_has

ENCODER_MODULES = (
    "fairseq.modules.transformer_layer",
    "fairseq.models.transformer.transformer_encoder",
)
CLASSIFIER_MODULES = ("fairseq.models.roberta.model", "fairseq.models.bart.model")
FAST_PATH_COPIES = tuple(
    f"{layer}_{kind}"
    for layer in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
)


def fast_path_copies(layer: Any) -> list[str]:
    """The parameters that an encoder layer keeps only for BetterTransformer."""
    return list(FAST_PATH_COPIES) if hasattr(layer, "load_to_BT") else []


def drop_fast_path_copies(weights: dict[str, Any]) -> None:
    """Only the release has them. It needs none to load, and any other fairseq refuses them."""
    for layer in [key.removesuffix("fc1_weight") for key in weights if key.endswith(".fc1_weight")]:
        # torch's own attention has an `in_proj_weight` too, but not all of these.
        if all(layer + name in weights for name in (*FAST_PATH_COPIES, "fc1.weight")):
            for name in FAST_PATH_COPIES:
                del weights[layer + name]


def disable_fast_path(module: ModuleType) -> bool:
    """Keep encoder layers off BetterTransformer, whose private signature has changed."""
    layer_class = module.TransformerEncoderLayerBase
    if "_load_from_state_dict" not in vars(layer_class):
        return False

    def load_without_fast_path(self: Any, state_dict: Any, prefix: str, *args: Any) -> None:
        # A checkpoint may lack the copies. Under --use-sharded-state, so does the layer.
        for name in self._parameters.keys() & FAST_PATH_COPIES:
            state_dict[prefix + name] = module.torch.zeros_like(self._parameters[name])
        super(layer_class, self)._load_from_state_dict(state_dict, prefix, *args)

    layer_class._load_from_state_dict = load_without_fast_path
    return True


@contextmanager
def script_as_python(importing: str) -> Iterator[None]:
    """torch 2.16 has no `torch.jit.script`. What fairseq and fairscale give it runs as it is."""
    if importing.partition(".")[0] != "fairseq":
        yield
        return
    with lent(import_module("torch.jit"), {"script": lambda function: function}):
        yield


def simplify_torch_version(module: ModuleType) -> bool:
    """The encoder reads each part of the version as a number, which `2.8.0a0` does not allow."""
    version = module.torch.__version__
    parts = version.partition("+")[0].split(".")[:3]
    if all(map(str.isdecimal, parts)) or not source_has(module, "torch.__version__"):
        return False
    # A real module, because TorchScript can look into no other object.
    torch = ModuleType("torch")
    vars(torch).update(
        __version__=f"{parts[0]}.{parts[1]}.0", __getattr__=partial(getattr, module.torch)
    )
    vars(module)["torch"] = torch
    return True


def reload_spectral_heads(module: ModuleType) -> bool:
    """A head's size is read from `out_proj.weight`, which spectral norm stores as `weight_orig`."""
    model = getattr(module, "BARTModel", None) or module.RobertaModel
    upgrade = model.upgrade_state_dict_named

    @wraps(upgrade)
    def upgrade_state_dict_named(self: Any, state_dict: Any, name: str) -> Any:
        aliases = {
            plain: value
            for key, value in state_dict.items()
            if "classification_heads." in key and key.endswith(".out_proj.weight_orig")
            if (plain := key.removesuffix("_orig")) not in state_dict
        }
        state_dict.update(aliases)
        try:
            return upgrade(self, state_dict, name)
        finally:
            for key in aliases:
                state_dict.pop(key, None)

    model.upgrade_state_dict_named = upgrade_state_dict_named
    return True


def pad_decoder_inputs(module: ModuleType) -> bool:
    """`audio_finetuning` forgets to pad `prev_output_tokens`, and leaves it a list."""
    forward = module.TransformerDecoder.forward
    if source_has(forward, "list"):
        return False

    @wraps(forward)
    def forward_padded(self: Any, prev_output_tokens: Any, *args: Any, **options: Any) -> Any:
        if isinstance(prev_output_tokens, list):
            pad = module.torch.nn.utils.rnn.pad_sequence
            prev_output_tokens = pad(prev_output_tokens, True, self.padding_idx)
        return forward(self, prev_output_tokens, *args, **options)

    module.TransformerDecoder.forward = forward_padded
    return True


def detect_nan_by_tensor_hooks(module: ModuleType) -> bool:
    """torch's old backward hooks fail on a module that returns a dict of lists, as encoders do."""
    from torch.utils._pytree import tree_leaves

    def add_hooks(self: Any, layer: Any) -> None:
        def watch_gradients(layer: Any, _: Any, output: Any) -> None:
            for leaf in tree_leaves(output):
                if module.torch.is_tensor(leaf) and leaf.requires_grad:
                    self.bhooks.append(leaf.register_hook(partial(self.bhook_fn, layer, None)))

        if self.forward:
            self.fhooks.append(layer.register_forward_hook(self.fhook_fn))
        if self.backward:
            self.fhooks.append(layer.register_forward_hook(watch_gradients))

    module.NanDetector.add_hooks = add_hooks
    return True


def reload_data2vec_text(module: ModuleType) -> bool:
    """That example reads `encoder.target_model`, which nothing sets, whenever it loads weights."""
    upgrade = module.BaseFairseqModel.upgrade_state_dict

    @wraps(upgrade)
    def upgrade_state_dict(self: Any, state_dict: Any) -> Any:
        # It is imported as a --user-dir, under any name, and a namesake may lack the fault.
        if (
            type(self).__name__ == "Data2VecTextModel"
            and source_has(self.upgrade_state_dict_named, "if self.encoder.target_model is None")
            and not hasattr(self.encoder, "target_model")
        ):
            self.encoder.target_model = None
        return upgrade(self, state_dict)

    module.BaseFairseqModel.upgrade_state_dict = upgrade_state_dict
    return True
