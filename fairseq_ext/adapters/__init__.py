"""Private. The only code that knows the insides of fairseq's models and trainer."""

# Importing fairseq registers the criterions, which need this package's modules whole.
import fairseq  # noqa: F401
