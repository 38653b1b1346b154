import pytest

from examples.summarisation.run import rouge


def test_rouge_is_the_mean_f1_of_stems():
    scores = rouge(["the cats sat\n", "no\n"], ["The cat sat down.", "yes"])
    assert scores == pytest.approx({"rouge1": 50 * 6 / 7, "rouge2": 40, "rougeL": 50 * 6 / 7})
