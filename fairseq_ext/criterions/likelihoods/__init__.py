"""How a model is run and scored: which positions count, the `sample_size`, and the stock log."""
