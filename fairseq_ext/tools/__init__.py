"""What the `fairseq-ext` commands do. Training imports none of it."""
