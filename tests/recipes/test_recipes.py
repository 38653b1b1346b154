"""Each recipe trains, resumes, validates and generates, and docs/recipes.md says what serves it.

A row that is out of date fails, and the message has the row to put in its place.
"""

import json
import logging
import math
import re

import pytest
import yaml
from omegaconf import OmegaConf

from fairseq_ext.compat.presets import CRITERIONS
from tests.recipes import corpora
from tests.recipes.table import EXAMPLES, RECIPES
from tests.support.commands import NO_CASE, ON_MAIN, ROOT, USER_DIR, run, train
from tests.support.processes import assert_success, launch

PAGE = ROOT / "docs/recipes.md"
TOKEN_LEVEL = [
    "fused_cross_entropy",
    "fused_distillation",
    "fused_label_smoothed_cross_entropy",
    "fused_rdrop",
    "label_smoothed_cross_entropy_r3f",
]
ON_THE_CPU = {
    "common": {"fp16": False, "cpu": True, "log_interval": 1, "tensorboard_logdir": None},
    "checkpoint": {"save_interval": 1},
    "dataset": {
        "num_workers": 0,
        "batch_size": 3,
        "required_batch_size_multiple": 1,
        "disable_validation": False,
    },
    "distributed_training": {"distributed_world_size": 1, "distributed_port": -1},
    "optimization": {"update_freq": [1]},
}


@pytest.fixture(scope="session")
def places(data, tables, recogniser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    places = {
        "pairs": data,
        "multi": data / "multi",
        "lm": data / "lm",
        "speech": data / "speech",
        "labelled": tables / "data",
        "audio": data / "audio",
        "languages": corpora.write_languages(data / "lm", folder / "languages"),
        "wav2vec": folder / "checkpoint_last.pt",
        "hubert": recogniser("hubert").split()[-1],
    }
    fit(RECIPES["wav2vec 2.0"], places, folder, 1)
    return places


def user_dir(recipe, folder):
    """A user's own package, which imports ours."""
    if recipe.user_dir is None:
        return USER_DIR
    package = folder / "own_package"
    if not package.exists():
        package.mkdir(parents=True)
        for entry in recipe.user_dir.iterdir():
            if entry.name != "__init__.py":
                (package / entry.name).symlink_to(entry)
        own = recipe.user_dir / "__init__.py"
        text = own.read_text() if own.exists() else ""
        (package / "__init__.py").write_text(f"{text}import fairseq_ext\n")
    return package


def fit(recipe, places, folder, updates, criterion=None, **how):
    folder.mkdir(exist_ok=True)
    data, plugin = places[recipe.data], user_dir(recipe, folder)
    criterion = criterion or recipe.criterion
    if recipe.config is None:
        flags = f"--criterion {criterion} --max-update {updates} --lr 0.005"
        return train(data, folder, flags, model=recipe.flags, user_dir=plugin, **how)
    config = yaml.safe_load((EXAMPLES / f"{recipe.config}.yaml").read_text())
    config.pop("hydra", None)
    config["lr_scheduler"] = {"_name": "fixed"}  # the recipes' own need more than three updates
    if "criterion" in recipe.flags:
        config["criterion"] = {"_name": criterion}
    changes = re.sub(r"\{(\w+)\}", lambda name: str(places[name[1]]), json.dumps(recipe.flags))
    merged = OmegaConf.merge(config, ON_THE_CPU, json.loads(changes))
    OmegaConf.save(merged, folder / "recipe.yaml")
    return run(
        "hydra-train",
        f"--config-dir {folder} --config-name recipe task.data={data} common.user_dir={plugin} "
        f"criterion._name={criterion} checkpoint.save_dir={folder} "
        f"optimization.max_update={updates}",
        **how,
    )


def try_criterions(names, checkpoint, plugin):
    """Those that make an update."""
    import argparse

    from fairseq import checkpoint_utils, utils
    from fairseq.trainer import Trainer

    utils.import_user_module(argparse.Namespace(user_dir=str(plugin)))
    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)])
    task.load_dataset("train", task_cfg=cfg.task)
    batches = task.get_batch_iterator(task.dataset("train"), max_sentences=4, max_positions=None)
    sample, served = next(batches.next_epoch_itr()), []
    logging.basicConfig(level=logging.INFO, force=True)
    OmegaConf.set_struct(cfg, False)
    stored = OmegaConf.to_container(cfg.criterion)
    for name in names:
        teacher = {"teacher_path": str(checkpoint)} if name == "fused_distillation" else {}
        own = stored if name == stored["_name"] else {}
        cfg.criterion = {**own, "_name": name, **teacher}
        try:
            trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
            assert math.isfinite(trainer.train_step([sample])["loss"])
            served.append(name)
        except (ValueError, TypeError) as error:
            # As with stock's `model`, a model that needs more than `net_input` gives a TypeError.
            assert isinstance(error, ValueError) or name == "weighted_model_loss"
            print("REFUSED", name, error)
    return served


def row(name, recipe, served, log):
    if set(TOKEN_LEVEL) <= set(served):
        served = ["token-level", *(other for other in served if other not in TOKEN_LEVEL)]
    ours = ", ".join(x if x == "token-level" else f"`{x}`" for x in served)
    paths = set(re.findall("model's head (is fused|takes the logits path)", log))
    fused = {(): "–", ("is fused",): "yes", ("takes the logits path",): "no"}[tuple(paths)]
    generates = "–" if recipe.generate is None else "yes"
    return f"| {name} | {ours} | {fused} | {generates} |"


@pytest.mark.sampled(NO_CASE)
@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, places, tmp_path):
    if ON_MAIN and "data2vec" in name:
        pytest.skip("data2vec needs torchvision there")
    recipe, checkpoint = RECIPES[name], tmp_path / "checkpoint_last.pt"
    fit(recipe, places, tmp_path, 1)
    resumed = fit(recipe, places, tmp_path, 3)
    assert resumed.column("num_updates") == [2, 3]

    plugin = user_dir(recipe, tmp_path)
    common = f"{places[recipe.data]} --path {checkpoint} --cpu --batch-size 4 --num-workers 0"
    task = f"{recipe.task.format(**places)} --required-batch-size-multiple 1"
    validated = run("validate", f"{common} {task} --user-dir {plugin} --log-format json")
    assert re.search(r'"valid\w*_loss": "\d', validated.log)
    if recipe.generate is not None:
        own = f"--user-dir {plugin}" if recipe.user_dir else ""
        generated = run("generate", f"{common} {task} {own} --max-len-b 12 {recipe.generate}")
        assert generated.log.count("\nH-") >= 4

    names = {*TOKEN_LEVEL, "sentence_prediction_r3f", "weighted_model_loss", recipe.criterion}
    names &= {*CRITERIONS, "fused_nat_loss"}
    (tried,) = outcomes = launch(try_criterions, sorted(names), checkpoint, plugin)
    assert_success(outcomes)
    line = row(name, recipe, tried.value, tried.output)
    assert line in PAGE.read_text(), "\n".join([line, *re.findall("REFUSED.*", tried.output)])
