"""From a labelled table to predictions: `prepare` and `predict`."""
