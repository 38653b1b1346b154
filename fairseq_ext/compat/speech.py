"""Repairs for speech: `w2v_path`, the masks and the decoders."""

from __future__ import annotations

import importlib
import inspect
import logging
import re
import sys
import warnings
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from .imports import Overlay
from .python_versions import hashable_dataclasses

W2V_MODULES = ("fairseq.models.wav2vec.wav2vec2_asr", "fairseq.models.hubert.hubert_asr")
_FINE_TUNED = "w2v_encoder.w2v_model."


def examples_folder() -> Path:
    package = Path(str(getattr(find_spec("fairseq"), "origin", ""))).parent
    # In a git checkout they are beside the package.
    own = package / "examples"
    return own if own.is_dir() else package.with_name("examples")


def offer_examples() -> None:
    """fairseq's examples import each other as `examples`, a name that only a checkout has."""
    if "examples" not in sys.modules and find_spec("examples") is None:
        sys.modules["examples"] = module_from_spec(ModuleSpec("examples", None, is_package=True))
    package = importlib.import_module("examples")
    # Last, so that a package of the user's keeps its own modules.
    if (folder := str(examples_folder())) not in package.__path__:
        package.__path__ = [*package.__path__, folder]


def _load_kenlm_decoder() -> None:
    if find_spec("flashlight") is None:
        raise ImportError("a language model needs its decoder; run: pip install flashlight-text")
    offer_examples()
    with hashable_dataclasses(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flashlight python bindings")
        decoders = importlib.import_module("examples.speech_recognition.w2l_decoder")
    # It gives up on all of flashlight if it lacks the part that only its Viterbi decoder needs.
    if not hasattr(decoders, "KenLM"):
        text = importlib.import_module("flashlight.lib.text.decoder")
        names = ("CriterionType", "LexiconDecoder", "LexiconDecoderOptions", "SmearingMode", "Trie")
        vars(decoders).update({name: getattr(text, name) for name in (*names, "KenLM")})


def start_kenlm_decoder(module: ModuleType) -> bool:
    init = module.CtcCriterion.__init__

    @wraps(init)
    def init_with_decoder(self: Any, cfg: Any, *args: Any, **options: Any) -> None:
        # A tuple, as text, whose first item is the model.
        if cfg.wer_kenlm_model or re.match(r"[\s(\[]*['\"][^'\"]", cfg.wer_args or ""):
            _load_kenlm_decoder()
        init(self, cfg, *args, **options)

    module.CtcCriterion.__init__ = init_with_decoder
    return True


def allow_empty_masks(module: ModuleType) -> bool:
    """The number of spans is rounded at random, and fairseq fails if that gives none."""
    compute = module.compute_mask_indices

    @wraps(compute)
    def compute_mask_indices(shape: Any, padding_mask: Any, *args: Any, **options: Any) -> Any:
        try:
            return compute(shape, padding_mask, *args, **options)
        except (IndexError, ValueError) as error:
            # The second is the main branch's.
            if not re.search("axis 0 with size 0|list assignment|never happens", str(error)):
                raise
        given = inspect.signature(compute).bind(shape, padding_mask, *args, **options).arguments
        # Rows are cut to as many masked places as the one with the fewest, unless told otherwise.
        if padding_mask is None or shape[0] == 1 or given.get("require_same_masks", True):
            return module.np.full(shape, False)
        rows = padding_mask.split(1)
        return module.np.concatenate(
            [compute_mask_indices(tuple(row.shape), row, *args, **options) for row in rows]
        )

    vars(module)["compute_mask_indices"] = compute_mask_indices
    return True


class _Encoder(dict[str, Any]):
    """Weights that lack the pre-training head."""


def take_encoder_of_fine_tuned(module: ModuleType) -> bool:
    """`w2v_path` must be a pre-training checkpoint, although a fine-tuned one holds its encoder."""
    checkpoints = module.checkpoint_utils

    def load_encoder(path: str, overrides: Any = None, **options: Any) -> Any:
        state = checkpoints.load_checkpoint_to_cpu(path, overrides, **options)
        own = _Encoder(
            (name.removeprefix(_FINE_TUNED), value)
            for name, value in state["model"].items()
            if name.startswith(_FINE_TUNED)
        )
        if not own:
            return state
        logging.getLogger("fairseq_ext").info(
            f"w2v_path takes the encoder of {path} and leaves its trained head; to keep that too, "
            "also give the file as --finetune-from-model (checkpoint.finetune_from_model)"
        )
        model = state["cfg"].model
        if model.w2v_args is None:
            return {**load_encoder(model.w2v_path, overrides), "model": own}
        from fairseq.dataclass.utils import OmegaConf

        cfg = model.w2v_args
        if OmegaConf.is_config(cfg):
            # A root of its own, since its interpolations start from there.
            cfg = OmegaConf.create(OmegaConf.to_container(cfg))
        else:
            cfg = module.convert_namespace_to_omegaconf(cfg)
        checkpoints.overwrite_args_by_name(cfg, overrides or {})
        # HuBERT's encoder is built from the dictionaries that it was pre-trained with.
        kept = "dictionaries" in (state.get("task_state") or {})
        return {"cfg": cfg, "model": own, **({"task_state": state["task_state"]} if kept else {})}

    upgrade = module.BaseFairseqModel.upgrade_state_dict

    @wraps(upgrade)
    def upgrade_state_dict(self: Any, state_dict: Any) -> Any:
        # An older copy of fairseq removes that head only after loading.
        if isinstance(state_dict, _Encoder):
            self.remove_pretraining_modules()
        return upgrade(self, state_dict)

    module.BaseFairseqModel.upgrade_state_dict = upgrade_state_dict
    vars(module)["checkpoint_utils"] = Overlay(checkpoints, load_checkpoint_to_cpu=load_encoder)
    return True
