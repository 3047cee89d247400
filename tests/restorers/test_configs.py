from itertools import pairwise

import pytest
import torch

import restorers
from restorers.ablation.config import AblationConfig
from restorers.cli.options import block, rows, settings
from restorers.configs.reading import RECIPES, checked, overridden, read_values
from restorers.data.catalogue import DATASETS
from restorers.data.datasets import PHOTOS
from restorers.data.toy_pairs import TOY_PAIRS
from restorers.training.config import TrainConfig
from restorers.training.run import Run

STUDY = """\
model: {preset: teaformer-light, scale: 4}
data: données d'été
test_data: [Set5, Urban100]
steps: 5e4
lr: 2e-4
seeds: [0, 1, 2]
baseline: w8
rows:
  w8: window
  w16: {name: window, window_size: 16}
  sliding+dsa: {name: tea, adaptive: false}
  mine: {name: "my_file.py:MyBlock", eps: 1e-5}
"""


def read(path, text=STUDY, encoding="utf-8", **overrides):
    path.write_bytes(text.encode(encoding))
    return checked(AblationConfig, overridden(read_values(path)[1], overrides))


def test_numbers_with_exponents_are_numbers(tmp_path):
    config = read(tmp_path / "a.yaml")
    assert (config.lr, config.steps, config.rows["mine"]["eps"]) == (2e-4, 50_000, 1e-5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_config(tmp_path, encoding):
    saved = read(tmp_path / "b.yaml", STUDY.replace("\n", "\r\n"), encoding)
    assert saved == read(tmp_path / "a.yaml")


def test_paths_beside_the_config_are_found_from_anywhere(tmp_path):
    (tmp_path / "données d'été").mkdir()
    (tmp_path / "my_file.py").touch()
    config = read(tmp_path / "a.yaml")
    assert config.data == [str(tmp_path / "données d'été")]
    assert config.test_data == ["Set5", "Urban100"]
    assert config.rows["mine"]["name"] == f"{tmp_path / 'my_file.py'}:MyBlock"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stesp", "unknown key 'stesp': did you mean 'steps'"),
        ("5e4", "many", "steps: input should be a valid integer"),
        ("5e4", "yes", "steps: expected a number"),
        ("2e-4", "-1", "lr: input should be greater than 0"),
        ("2e-4", ".nan", "lr: input should be a finite number"),
        ("steps: 5e4", "", "steps: this key is required"),
        ("w16:", "w8:", "line 10: the key 'w8' is given twice"),
        ("w16:", "W8:", "differ only in letter case"),
        ("w16:", "../up:", "can't name a folder"),
        ("w16:", "bicubic:", "taken by the report"),
        ("baseline: w8", "baseline: w9", "unknown baseline 'w9'"),
        ("[0, 1, 2]", "[0, 0]", "repeats a seed"),
        ("  w8:", "\tw8:", "line 9"),
        ("lr:", "stages: [{strat: 1}]\nlr:", "did you mean 'start'"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.yaml", STUDY.replace(old, new))


def test_overrides_reach_inside(tmp_path):
    assignments = settings(["model.dim=48", "rows.w8.shift=0", "lr=1e-3", "seeds=[4]"], steps=7)
    config = read(tmp_path / "a.yaml", **assignments)
    assert config.model == {"preset": "teaformer-light", "scale": 4, "dim": 48}
    assert config.rows["w8"] == {"name": "window", "shift": 0}
    assert (config.lr, config.seeds, config.steps) == (1e-3, [4], 7)


def test_rows_on_the_command_line():
    assert rows(["w16=window:window_size=16"]) == {"w16": {"name": "window", "window_size": 16}}
    assert block("a b/f.py:Mine") == {"name": "a b/f.py:Mine"}
    parsed = block("f.py:Mine:sizes=[1,2],fast=false")
    assert parsed == {"name": "f.py:Mine", "sizes": [1, 2], "fast": False}
    with pytest.raises(ValueError, match="LABEL=BLOCK"):
        rows(["window:window_size=16"])


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_builds_its_models(name, tmp_path):
    values = read_values(name)[1]
    if "model" not in values:  # a recipe for fine-tuning takes it from a file
        values |= {"init": tmp_path / "m.safetensors", "model": {"scale": 2}}
        restorers.save(restorers.build("swinir-light", scale=2, depths=[1]), values["init"])
    if "rows" in values:
        study = checked(AblationConfig, values)
        configs = [study.run(label, 0) for label in study.rows]
    else:
        configs = [checked(TrainConfig, values)]
    for config in configs:
        with torch.device("cpu" if config.init else "meta"):
            run = Run(config, tmp_path)
        assert run.scale == values["model"].get("scale", 1)
        config.task_for(run.scale, run.in_channels)  # refuses a model that doesn't suit the task
    sets = {*configs[0].data, *configs[0].val_data, *configs[0].test_data}
    offline = {*PHOTOS, *TOY_PAIRS}
    assert sets <= (offline if name.endswith("-small") else {*offline, *DATASETS})


@pytest.mark.parametrize("name", ["quick-ablation", "gpu-ablation", "table2-small"])
def test_the_shipped_ablations_compare_the_main_blocks_over_seeds(name):
    study = checked(AblationConfig, read_values(name)[1])
    assert len(study.seeds) >= 2
    assert {"window", "sliding", "tea"} <= set(study.rows)


def test_the_progressive_schedule_is_restormers():
    config = checked(TrainConfig, read_values("table5-grey")[1])
    starts = [stage.start for stage in config.all_stages]
    lengths = [end - start for start, end in pairwise([*starts, config.steps])]
    assert lengths == [92_000, 64_000, 48_000, 36_000, 36_000, 24_000]
    assert [stage.patch_size for stage in config.all_stages] == [128, 160, 192, 256, 320, 384]
    assert [stage.batch_size for stage in config.all_stages] == [8 * n for n in (8, 5, 4, 2, 1, 1)]
    assert config.model == {"preset": "teaformer-unet", "norm_bias": False, "in_channels": 1}
    assert (config.mixup, config.constant_steps, config.clip_norm) == (1.2, 92_000, 0.01)


def test_a_config_extends_files_and_recipes_however_it_was_saved(tmp_path):
    base = tmp_path / "études 1" / "base.yaml"
    for name in ("flou é", "net"):
        (base.parent / name).mkdir(parents=True)
    text = "extends: pairs-small\r\ndata: flou é::net\r\nmodel: {dim: 8}\r\n"
    base.write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "mine.yaml").write_text("extends: études 1/base.yaml\nsteps: 3", "utf-16")
    name, values = read_values(tmp_path / "mine.yaml")
    assert (name, values["steps"], values["task"]) == ("mine", 3, "pairs")
    assert values["data"] == f"{base.parent / 'flou é'}::{base.parent / 'net'}"
    assert (values["model"]["dim"], values["model"]["depths"]) == (8, [1, 1])
    replaced = read_values({"extends": base, "model": {"preset": "restormer"}})[1]
    assert replaced["model"] == {"preset": "restormer"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: mine.yaml", "extends itself"),
        ("extends: table5-gray", "did you mean 'table5-grey'"),
        ("extends: gone.yaml", "no such config file"),
        ("extends: {a: 1}", "expected a recipe or a file"),
        ("task: denoisng", "did you mean 'denoising'"),
        ("test_sigma: 25", "the task is super-resolution"),
        ("task: denoising\ntrain_sigma: [50, 0]", "lower one first"),
        ("task: denoising\ntest_sigma: 0.1", "scale 0 to 255"),
        ("metrics: [psnr, lpisp]", "did you mean 'lpips'"),
    ],
)
def test_mistakes_in_extends_and_in_the_task_are_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(f"steps: 1\n{text}")
    with pytest.raises(ValueError, match=message):
        checked(TrainConfig, read_values(tmp_path / "mine.yaml")[1])
