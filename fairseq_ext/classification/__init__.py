"""Private. From a labelled table to predictions: import-hf, prepare and predict."""
