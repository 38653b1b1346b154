"""Runnable recipes. Run each from the repository's root, as `python -m examples.<name>...`."""

from pkgutil import extend_path

# Some checkouts of fairseq import their own `examples`, which this package would hide.
__path__ = extend_path(__path__, __name__)
