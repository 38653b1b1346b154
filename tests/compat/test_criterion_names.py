"""Under `fused_x`, a project's code finds the name `x` wherever it looks."""

from dataclasses import dataclass

import pytest
import torch
from omegaconf import II, OmegaConf

from tests.support.commands import DECODER, run, train

NAME = "label_smoothed_cross_entropy"


def report(place, name):
    answers = [name == NAME, not name != NAME, name in {NAME}, name.startswith("label")]  # noqa: SIM202
    print(f"{place} finds", *answers)


def register_a_project():
    from fairseq import criterions, models, tasks, trainer
    from fairseq.models.transformer_lm import (
        TransformerLanguageModel,
        TransformerLanguageModelConfig,
    )
    from fairseq.tasks.language_modeling import LanguageModelingConfig, LanguageModelingTask

    @dataclass
    class TaskConfig(LanguageModelingConfig):
        loss: str = II("criterion._name")

    @tasks.register_task("asking", dataclass=TaskConfig)
    class Task(LanguageModelingTask):
        def build_criterion(self, cfg):
            report("task", self.args.loss)
            return super().build_criterion(cfg)

    @dataclass
    class ModelConfig(TransformerLanguageModelConfig):
        loss: str = II("criterion._name")

    @models.register_model("asking", dataclass=ModelConfig)
    class Model(TransformerLanguageModel):
        @classmethod
        def build_model(cls, cfg, task):
            report("model", cfg.loss)
            cfg.activation_fn, cfg.loss = "relu", cfg.loss
            return super().build_model(cfg, task)

    stock = criterions.CRITERION_REGISTRY[NAME]

    @criterions.register_criterion("asking", dataclass=getattr(stock, "__dataclass"))
    class Criterion(stock):
        @classmethod
        def build_criterion(cls, cfg, task):
            print("criterion finds", cfg._name == "asking")
            return super().build_criterion(cfg, task)

    init = trainer.Trainer.__init__

    def init_and_ask(self, cfg, *args):
        report("trainer", cfg.criterion._name)
        OmegaConf.to_yaml(cfg.criterion)
        init(self, cfg, *args)

    trainer.Trainer.__init__ = init_and_ask


def fit(data, folder, command, criterion):
    how = {"prelude": [register_a_project]}
    if command == "train":
        flags = f"--task asking --criterion {criterion} --max-update 1"
        return train(data / "lm", folder, flags, model=f"--arch asking {DECODER}", **how)
    (folder / "job.yaml").write_text(
        f"common: {{cpu: true}}\ntask: {{_name: asking, data: {data}/lm}}\n"
        "model: {_name: asking, decoder_layers: 1, decoder_embed_dim: 16}\n"
        f"criterion: {{_name: {criterion}}}\noptimizer: {{_name: adam}}\n"
        "lr_scheduler: {_name: fixed}\noptimization: {max_update: 1}\n"
        f"dataset: {{batch_size: 2, num_workers: 0}}\ncheckpoint: {{save_dir: {folder}}}\n"
    )
    return run(command, f"--config-dir {folder} --config-name job", **how)


@pytest.mark.parametrize("command", ["train", "hydra-train"])
def test_a_drop_in_answers_to_stocks_name(data, tmp_path, command):
    log = fit(data, tmp_path, command, f"fused_{NAME}").log
    for place in ("task", "model", "trainer"):
        assert f"{place} finds True True True True" in log
    assert "head is fused" in log
    stored = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)["cfg"]["criterion"]
    assert type(stored["_name"]) is str and stored["_name"] == f"fused_{NAME}"


@pytest.mark.parametrize("command", ["train", "hydra-train"])
def test_a_projects_criterion_finds_its_own_name(data, tmp_path, command):
    log = fit(data, tmp_path, command, "fused_asking").log
    assert "criterion finds True" in log and "head is fused" in log
    assert "trainer finds False False False False" in log
