"""From scores to a file for --sentence-weights."""

from __future__ import annotations

import numpy as np

from ...adapters.corpora import audio_of
from ...adapters.model import Trained, class_names_of
from .corpus import Part


def weights_of(trained: Trained, part: Part, scores: np.ndarray, ratio: float) -> np.ndarray:
    """0 for the `ratio` of the scored lines with the highest loss, and for any that is infinite."""
    scored = np.flatnonzero(~np.isnan(scores))
    weights = (~np.isinf(scores)).astype(np.int8)
    weights[scored[np.argsort(-scores[scored], kind="stable")[: round(ratio * len(scored))]]] = 0
    if "HubertPretrainingTask" not in class_names_of(trained.task):
        return weights
    # It numbers only the clips that its limits keep.
    sizes, limits = np.array(audio_of(part.dataset).sizes), trained.replaced
    shortest, longest = limits.get("min_sample_size") or 0, limits.get("max_keep_size") or np.inf
    return weights[(shortest <= sizes) & (sizes <= longest)]
