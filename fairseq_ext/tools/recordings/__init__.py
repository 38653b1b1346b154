"""A table of clips and transcripts becomes a data folder for CTC."""
