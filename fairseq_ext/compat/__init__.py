"""Repairs that let fairseq run on today's Python and PyTorch.

Each repair is made in memory, when the module that has the fault is imported. The start-up hook
loads this package under another name, so its imports are relative and light.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

from . import (
    checkpoints,
    distributed,
    epochs,
    git_main,
    half_precision,
    hydra,
    loading,
    models,
    numpy_2,
    older,
    optimizer_name,
    presets,
    python_versions,
    resuming,
    saving,
    speech,
    stored_configs,
    tasks,
)
from .changes import SWITCH as SWITCH
from .changes import is_enabled
from .imports import Repair, watcher

REPAIRS = (
    Repair("safe-checkpoints", checkpoints.LOADING_MODULES, checkpoints.load_safely),
    Repair("atomic-checkpoints", ("fairseq.checkpoint_utils",), saving.save_atomically),
    Repair(
        "async-checkpoints",
        ("fairseq.dataclass.initialize", "fairseq.distributed.utils"),
        saving.write_in_step,
    ),
    Repair("fresh-criterion", ("fairseq.trainer",), checkpoints.start_criterion_afresh),
    Repair("older-tasks", ("fairseq.checkpoint_utils",), stored_configs.tolerate_lost_keys),
    Repair("lost-flags", ("fairseq.checkpoint_utils",), stored_configs.tolerate_lost_flags),
    Repair("better-transformer", ("fairseq.modules.transformer_layer",), models.disable_fast_path),
    Repair("optional-types", ("fairseq.dataclass.utils",), python_versions.read_optional_types),
    Repair("forked-workers", ("fairseq.data.iterators",), python_versions.fork_loader_workers),
    Repair("numpy-aliases", numpy_2.RENAMED_IN, numpy_2.restore_names),
    Repair("numpy-offsets", ("fairseq.data.indexed_dataset",), numpy_2.widen_offsets),
    Repair("prefetch-at-exit", ("fairseq.data.iterators",), loading.end_prefetching_at_exit),
    Repair("remainder-resume", ("fairseq.data.iterators",), loading.resume_before_remainder),
    Repair("stale-loader", ("fairseq.trainer",), epochs.renew_stale_loader),
    Repair("stale-crops", ("fairseq.trainer",), epochs.renew_crops),
    Repair("racing-masks", ("fairseq.trainer",), epochs.draw_in_one_thread),
    Repair("long-lines", ("fairseq.data.token_block_dataset",), loading.widen_block_sizes),
    Repair("cached-data", ("fairseq.data.indexed_dataset",), loading.read_before_prefetch),
    Repair("whole-words", ("fairseq.tasks.masked_lm",), loading.mask_whole_words),
    Repair("default-upsampling", ("fairseq.tasks.translation",), loading.take_each_shard_once),
    Repair("plain-bpes", ("fairseq.data.encoders",), loading.offer_every_bpe),
    Repair("torch-version", models.ENCODER_MODULES, models.simplify_torch_version),
    Repair("spectral-heads", models.CLASSIFIER_MODULES, models.reload_spectral_heads),
    Repair("wav2vec-seq2seq", ("fairseq.models.wav2vec.wav2vec2_asr",), models.pad_decoder_inputs),
    Repair("fine-tuned-w2v-path", speech.W2V_MODULES, speech.take_encoder_of_fine_tuned),
    Repair("empty-masks", ("fairseq.data.data_utils",), speech.allow_empty_masks),
    Repair("kenlm-decoder", ("fairseq.criterions.ctc",), speech.start_kenlm_decoder),
    Repair("data2vec-text", ("fairseq.models.fairseq_model",), models.reload_data2vec_text),
    Repair("nan-detector", ("fairseq.nan_detector",), models.detect_nan_by_tensor_hooks),
    Repair(
        "mbart-task", ("fairseq.tasks.translation_from_pretrained_bart",), tasks.keep_mbart_args
    ),
    Repair("denoising-flags", ("fairseq.tasks.denoising",), tasks.share_position_flags),
    Repair("audio-without-sox", ("fairseq.data.audio.audio_utils",), tasks.read_audio_without_sox),
    Repair("speech-bleu", tasks.BLEU_MODULES, tasks.score_validation_bleu),
    Repair("score-sacrebleu", ("fairseq_cli.score",), tasks.score_lines),
    Repair("score-sentences", ("fairseq.scoring.bleu",), tasks.accept_bare_indices),
    Repair("last-batch", ("fairseq.data.data_utils",), git_main.keep_last_batch),
    Repair("hubert-ctc", ("fairseq.models.hubert.hubert_asr",), git_main.build_hubert_ctc),
    Repair("torchrun-variables", ("fairseq.distributed.utils",), git_main.obey_torchrun),
    Repair("local-rank", ("fairseq.options",), distributed.accept_local_rank),
    Repair("ddp-on-cpu", (distributed.DDP_MODULE,), distributed.allow_ddp_on_cpu),
    Repair("ddp-unused-copies", (distributed.DDP_MODULE,), distributed.hide_unused_copies),
    Repair(
        "legacy-ddp-recovery", (distributed.LEGACY_DDP_MODULE,), distributed.end_no_sync_on_error
    ),
    Repair("fp16-recovery", ("fairseq.optim.fp16_optimizer",), distributed.use_averaged_gradients),
    Repair("amp-recovery", ("fairseq.optim.amp_optimizer",), distributed.keep_amp_in_step),
    Repair("amp-unscaling", ("fairseq.optim.amp_optimizer",), half_precision.unscale_once),
    Repair("amp-masking", (*half_precision.MASKING_MODELS,), half_precision.mask_under_autocast),
    Repair("amp-index-put", ("fairseq.utils",), half_precision.put_under_autocast),
    Repair("bf16-without-tpu", ("fairseq.options",), half_precision.allow_bf16_without_tpu),
    Repair("gather-on-cpu", ("fairseq.distributed.utils",), distributed.allow_gather_on_cpu),
    Repair("empty-validation", ("fairseq.tasks.fairseq_task",), distributed.skip_empty_batches),
    Repair("fp16-on-cpu", ("fairseq.optim.fp16_optimizer",), half_precision.flatten_on_cpu),
    Repair("overflow-on-cpu", ("fairseq.trainer",), half_precision.skip_overflow_on_cpu),
    Repair(
        "sharded-fp16",
        ("fairseq.distributed.fully_sharded_data_parallel",),
        half_precision.halve_before_sharding,
    ),
    *hydra.REPAIRS,
    Repair("hydra-presets", ("hydra._internal.hydra",), presets.offer_presets),
    Repair("hydra-criterions", ("fairseq.dataclass.initialize",), presets.register_before_use),
    Repair("older-user-dir", ("fairseq.utils",), older.accept_imported_user_dir),
    Repair("older-wav2vec", ("fairseq.models.wav2vec.wav2vec2",), older.keep_convolved_input),
    Repair("own-user-dir", ("fairseq.options",), presets.register_before_parsing),
    Repair("optimizer-name", (*optimizer_name.PLACES,), optimizer_name.offer_optimizer),
    Repair("spawned-criterions", ("fairseq.criterions",), presets.register_before_building),
)
# It has no switch: a run's checkpoints must also say that a repair was turned off.
_RECORD = Repair("record-of-repairs", ("fairseq.trainer",), resuming.keep_repairs_of_run)
# Repairs that last only while a module is imported, each with the first Python that needs it.
WHILE_IMPORTING = {
    "dataclass-defaults": ((3, 11), python_versions.hashable_dataclasses),
    "typing-io": ((3, 13), python_versions.typing_io),
    "torch-script": ((3, 10), models.script_as_python),
    "older-collections": ((3, 10), older.abstract_collections),
    "older-numpy": ((3, 10), older.numpy_float),
}
# The others wrap functions whose arguments differ in a copy that is too old for our criterions.
_FOR_ANY_COPY = ("safe-checkpoints", "numpy-aliases", "optional-types", "own-user-dir")


def _apply(repair: Repair, module: ModuleType) -> None:
    if older.is_too_old() and repair.name not in _FOR_ANY_COPY and "hydra" not in repair.name:
        return
    try:
        if repair.apply(module):
            watcher().applied.add(repair.name)
    except (AttributeError, ImportError, LookupError, OSError, TypeError) as error:
        # A fork may be built otherwise, and must still import. `doctor` reports it.
        watcher().misfits[repair.name] = error


def install() -> None:
    """Arrange for the repairs, once per process."""
    watch = watcher()
    if watch.installed:
        return
    watch.installed = True
    for name, (since, context) in WHILE_IMPORTING.items():
        if is_enabled(name) and sys.version_info >= since:
            watch.while_importing.append(context)
            watch.applied.add(name)
    after_import("fairseq.dataclass.initialize", presets.register_user_dir)
    for repair in (*REPAIRS, _RECORD):
        if repair is _RECORD or is_enabled(repair.name):
            for module in repair.modules:
                after_import(module, partial(_apply, repair))


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Run `action` on a fairseq or hydra module once it is imported, or now if it already is."""
    watcher().after_import(name, action)


def repairs_in_force() -> list[str]:
    return sorted(watcher().applied - {_RECORD.name})
