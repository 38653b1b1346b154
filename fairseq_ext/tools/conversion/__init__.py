"""Models on their way into fairseq, and out of it."""
