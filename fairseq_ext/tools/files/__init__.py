"""The tables, recordings and tokenisers that the commands read, and atomic writing."""
