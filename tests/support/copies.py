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


def _is_ours(name):
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY

    from fairseq_ext.compat.presets import CRITERIONS

    configs = [CRITERION_DATACLASS_REGISTRY.get(x) for x in CRITERIONS]
    flags = {x for config in filter(None, configs) for x in config.__dataclass_fields__}
    return name in CRITERIONS or name.removeprefix("--").replace("-", "_") in flags


def what_is_lacking(output):
    """The task, model, flag or module of fairseq's that a test asked this copy for in vain."""
    found = IS_OLDER and _LACKS.search(output)
    name = found and next(filter(None, found.groups()))
    return name if name and not _is_ours(name) else None


def forget_task_state():
    """In some copies all tasks share one state, so a test would get an earlier one's dictionary."""
    from fairseq.tasks import fairseq_task

    vars(getattr(fairseq_task, "StatefulContainer", object)).get("_state", {}).clear()
