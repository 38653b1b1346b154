"""A pytest plug-in that makes fairseq's own tests train with our drop-ins; see docs/recipes.md."""

from itertools import pairwise

import pytest
from fairseq import options

import fairseq_ext  # noqa: F401
from fairseq_ext.compat.presets import CRITERIONS


@pytest.fixture(autouse=True)
def drop_ins(monkeypatch, record_property):
    parse = options.parse_args_and_arch

    def parse_with_drop_in(parser, words, *args, **kwargs):
        if "--arch" in words:
            stock = dict(pairwise(words)).get("--criterion", "cross_entropy")
            if f"fused_{stock}" in CRITERIONS:
                words = [*words, "--criterion", f"fused_{stock}"]
                record_property("drop-in", stock)
        return parse(parser, words, *args, **kwargs)

    monkeypatch.setattr(options, "parse_args_and_arch", parse_with_drop_in)
