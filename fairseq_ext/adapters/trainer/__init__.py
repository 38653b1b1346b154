"""The hooks into fairseq's trainer, the step that they fill, and what they store."""

# ruff: noqa: F401
from .collectives import collectives_started, names_a_collective
from .hooks import BESIDE, TrainerHooks, num_updates
from .patches import PATCHES, apply_patches
from .progress import peak_gigabytes
from .step import Noise, Step, data_parallel_group
from .streams import streams_kept
