"""One override switches the configs that come with fairseq to our criterions."""

import pytest
from omegaconf import OmegaConf

from fairseq_ext.compat import SWITCH
from fairseq_ext.compat.speech import examples_folder
from tests.support.commands import NO_CASE, ROOT, assert_same_weights, run

CONFIGS = examples_folder() / "roberta/config"
TINY = (
    "common.fp16=false common.cpu=true common.log_interval=1 dataset.num_workers=0 "
    "optimization.max_update=2 +model.encoder_layers=1 +model.encoder_embed_dim=16 "
    "+model.encoder_ffn_embed_dim=16 +model.encoder_attention_heads=2 checkpoint.no_save=true "
    "model.dropout=0 model.attention_dropout=0"
)


def without(repair, options):
    return run("hydra-train", options, env={SWITCH: repair}, check=False).log


def test_glue(tables):
    options = (
        f"--config-dir {CONFIGS}/finetuning --config-name cola task.data={tables}/data {TINY} "
        "task.num_classes=3 checkpoint.restore_file=none.pt"
    )
    stock = run("hydra-train", options)
    options += " criterion._name=sentence_prediction_r3f"
    ours = run("hydra-train", options)
    assert "criterion.regression_target" in without("hydra-criterions", options)
    assert ours.column("symm_kl")[0] is not None
    assert ours.column("loss") == pytest.approx(stock.column("loss"), abs=2e-3)


def test_pretraining_whose_criterion_is_a_bare_name(data):
    options = (
        f"--config-dir {CONFIGS}/pretraining --config-name base task.data={data}/lm {TINY} "
        "task.tokens_per_sample=16 optimization.update_freq=[1]"
    )
    stock = run("hydra-train", options)
    options += " criterion._name=fused_masked_lm"
    ours = run("hydra-train", options)
    assert "Could not override" in without("hydra-bare-names", options)
    assert "is fused" in ours.log
    assert_same_weights(ours.weights, stock.weights)


@pytest.mark.sampled(NO_CASE)
def test_a_criterion_that_a_defaults_list_chose_can_be_renamed(data, tmp_path):
    """Only Hydra 1.0 keeps the first one's class."""
    preset = OmegaConf.load(ROOT / "fairseq_ext/presets/fused_cross_entropy.yaml")
    preset.pop("criterion")
    text = "# @package _group_\ndefaults:\n  - criterion: cross_entropy\n"
    (tmp_path / "own.yaml").write_text(text + OmegaConf.to_yaml(preset))
    options = (
        f"--config-dir {tmp_path} --config-name own criterion._name=fused_cross_entropy "
        f"task.data={data} optimization.max_update=1 checkpoint.no_save=true common.cpu=true"
    )
    assert "head is fused" in run("hydra-train", options).log


def test_minimum_risk_and_chrf(data):
    options = (
        f"--config-dir {ROOT}/criterions --config-name fused_label_smoothed_cross_entropy "
        f"task.data={data} common.cpu=true common.log_interval=1 common.log_format=json "
        "optimization.max_update=1 checkpoint.no_save=true checkpoint.best_checkpoint_metric=chrf "
        "dataset.num_workers=0 +criterion.loss_terms=mrt +criterion.mrt_samples=2 "
        "+criterion.report_generation=chrf +criterion.generation_max_len_b=5"
    )
    result = run("hydra-train", options)
    assert result.column("risk")[0] > 0 and "chrf" in result.records("valid")[-1]


def test_a_presets_widths_follow_the_one_that_is_changed(data):
    for path in ROOT.glob("fairseq_ext/presets/*.yaml"):
        cfg = OmegaConf.merge(OmegaConf.load(path), {"model": {"decoder_embed_dim": 64}})
        assert {cfg.model.get(f"decoder_{x}_dim", 64) for x in ("input", "output")} == {64}, path
    options = (
        f"--config-name fused_cross_entropy task.data={data} model.decoder_embed_dim=64 "
        "common.cpu=true optimization.max_update=1 checkpoint.no_save=true dataset.num_workers=0"
    )
    assert run("hydra-train", options).weights["decoder.output_projection.weight"].shape[1] == 64
