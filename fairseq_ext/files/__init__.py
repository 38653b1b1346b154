"""The files that training reads: text as it is really saved, weights, and our manifest."""

MISSING_EXTRA = "this needs Hugging Face's libraries; run: pip install transformers"


class InputError(ValueError):
    """Something that the user can fix. Commands print it without a traceback."""
