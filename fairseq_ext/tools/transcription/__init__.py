"""From a CTC checkpoint and recordings to transcripts and their error rate."""
