"""For `make test FAIRSEQ=checkout`: what an older copy of fairseq cannot be tested on."""

import re
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(find_spec("fairseq").origin).parent
# The release has this, and so has the main branch.
IS_OLDER = not (FOLDER / "criterions/label_smoothed_cross_entropy_with_ctc.py").exists()
# How fairseq's own parser, or Python, says that a copy lacks something.
_LACKS = re.compile(
    r"argument --(?:task|arch/-a|ddp-backend|bpe|scoring|criterion): invalid choice: '([\w-]+)'"
    r"|unrecognized arguments:.*? (--[\w-]+)"
    r"|No module named '(fairseq[\w.]*)'"
    r"|cannot import name '(\w+)' from 'fairseq[.']"
)
# The test, what its failure says, and the reason.
_KNOWN = (
    ("", "'method' object is not iterable", "has a hubert_pretraining that cannot load labels"),
    ("", "Key 'encoder_embed_path' is not in struct", "cannot build a transformer under Hydra"),
    ("", "which S2TTransformerModel lacks", "has no CTC head for speech to text"),
    (
        r"terms\.py.*\[ctc",
        "'NoneType' object is not a mapping",
        "has no CTC head for speech to text",
    ),
    ("", "Additional config directory .*/examples/", "lacks that config"),
    ("stock_flags_and_defaults", "KeyError", "has no dataclass for that criterion"),
    ("adaptive_softmax", "adaptive_softmax_factor", "cannot build that model"),
    (
        "tests/released/",
        "in_proj_|loading state_dict|infer task type",
        "opens no checkpoint of 0.12.2",
    ),
    ("changing_the_name_is_enough", "different sizes|one element", "has another `model` criterion"),
    (
        "fails_without|version_has_letters|whole_words|nan_gradient|no_remainder",
        "",
        "lacks that fault",
    ),
    ("workers_are_kept", "no attribute .reuse_dataloader", "keeps no loader"),
    ("older_checkpoint_loads", "which are left out", "still has those settings"),
    ("crops_its_frames", "DID NOT RAISE", "lacks crop_seq_to_multiple"),
    (
        "",
        "Checkpointing is not compatible with .grad",
        "allows no gnorm_<term> with checkpointed layers",
    ),
    ("meets_every_fault", "raise failures.pop", "reports a full disk in torch's words"),
    ("", "KeyError: 'criterion'", "stores no entry for a criterion without weights"),
    ("decodes_with_a_language_model", "without..kenlm-decoder", "has `examples` beside it"),
    ("from_before_hydra", "KeyError: 'epoch'", "lacks that fault"),
    ("general_terms.*distill", "distill_kl", "lets the teacher draw from the masks' stream"),
    (r"test_pre_training\[\w+-2-4", "not equal", "starts its workers anew in each epoch"),
    (
        "run_the_model_twice",
        "BACKWARD_P",
        "fails in fairscale with shards per layer and two passes",
    ),
)


def _is_ours(name):
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY

    from fairseq_ext.compat.presets import CRITERIONS

    configs = [CRITERION_DATACLASS_REGISTRY.get(x) for x in CRITERIONS]
    flags = {x for config in filter(None, configs) for x in config.__dataclass_fields__}
    return name in CRITERIONS or name.removeprefix("--").replace("-", "_") in flags


def excuse(test, output):
    """Why a test that failed cannot pass on this copy. The release and main have none."""
    if not IS_OLDER:
        return None
    for name, symptom, reason in _KNOWN:
        if re.search(name, test) and re.search(symptom, output):
            return reason
    name = (found := _LACKS.search(output)) and next(filter(None, found.groups()))
    return f"lacks {name}" if name and not _is_ours(name) else None


def forget_task_state():
    """In some copies all tasks share one state, so a test would get an earlier one's dictionary."""
    from fairseq.tasks import fairseq_task

    vars(getattr(fairseq_task, "StatefulContainer", object)).get("_state", {}).clear()
