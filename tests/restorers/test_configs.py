import re
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import settings as budget
from hypothesis import strategies as st

import restorers
from restorers.ablation.config import AblationConfig
from restorers.cli.options import block, rows, settings
from restorers.configs.parsing import as_yaml, parse_yaml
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


@pytest.mark.parametrize("init", ["x.pth", "x.pth:img_range=1,mean=[0.5, 0.5, 0.5]"])
def test_weights_beside_the_config_are_found_with_their_options(tmp_path, init):
    (tmp_path / "a.yaml").write_text(f"init: {init}")
    assert read_values(tmp_path / "a.yaml")[1]["init"] == init
    (tmp_path / "x.pth").touch()
    assert read_values(tmp_path / "a.yaml")[1]["init"] == str(tmp_path / init)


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
        ("  w16:", "  <<: {a: tea}\n  'w8':", "line 11: the key 'w8' is given twice"),
        ("w16:", "[w, 16]:", "line 10: a key is a name"),
        ("2e-4", "!!python/name:os.system", "line 5: a config holds plain values"),
        ("5e4", "1:30", "steps: input should be a valid integer"),
        ("w16:", "W8:", "differ only in letter case"),
        ("w16:", "../up:", "can't name a folder"),
        ("w16:", "bicubic:", "taken by the report"),
        ("baseline: w8", "baseline: w9", "unknown baseline 'w9'"),
        ("[0, 1, 2]", "[0, 0]", "repeats a seed"),
        ("lr:", "latency_size: 100000\nlr:", "latency_size: .* less than or equal to 2048"),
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


@pytest.mark.parametrize("name", ["1.10", "010", "1e3", "off", "No", "true", "2024-01-31", "1_0"])
def test_a_name_stays_the_text_that_was_typed(tmp_path, name):
    text = f"steps: 1\ndata: [{name}]\nbaseline: {name}\nrows: {{1.1: tea, {name}: window}}"
    config = read(tmp_path / "a.yaml", text, **settings([f"rows.{name}.shift=0"]))
    assert config.rows == {"1.1": "tea", name: {"name": "window", "shift": 0}}
    assert (config.baseline, config.data) == (name, [name])
    assert settings([f"baseline={name}", f"rows={{{name}: tea}}"]) == {
        "baseline": name,
        "rows": {name: "tea"},
    }


def test_numbers_are_decimal(tmp_path):
    config = read(tmp_path / "a.yaml", STUDY.replace("[0, 1, 2]", "[010, 08, 1_000]"))
    assert config.seeds == [10, 8, 1000]
    assert block("window:window_size=016")["window_size"] == 16


def test_no_switches_an_option_off_unless_it_is_quoted(tmp_path):
    text = STUDY.replace("false", "no").replace("eps: 1e-5", "mode: 'off'") + "recompute: on"
    config = read(tmp_path / "a.yaml", text)
    assert config.rows["sliding+dsa"]["adaptive"] is False and config.recompute is True
    assert config.rows["mine"]["mode"] == "off"
    assert block("tea:adaptive=off,init=0.1") == {"name": "tea", "adaptive": False, "init": 0.1}


def test_a_config_that_is_written_reads_back_the_same():
    values = {"z": ["off", "No", "1e3", "010", "é\udce9", 1e-5, False, None], "1.10": {"a": 1}}
    assert repr(parse_yaml(as_yaml(values), "the text")) == repr(values)


def test_anchors_and_merges_share_options(tmp_path):
    text = "steps: 1\nrows:\n  a: &a {name: window, shift: 0}\n  b: {<<: *a, shift: 2}\n  c: *a"
    found = read(tmp_path / "a.yaml", text).rows
    assert [row["shift"] for row in found.values()] == [0, 2, 0] and found["b"]["name"] == "window"
    both = parse_yaml("model: {dim: &n 48}\nlabel: *n", "a config", key=None)
    assert both == {"model": {"dim": 48}, "label": "48"}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_means_the_same_in_yaml_1_1(name):
    older = pytest.importorskip("yaml")
    text = RECIPES[name].read_text("utf-8")
    with_points = re.sub(r"(?<![\w.])(\d+)e-", r"\1.0e-", text)  # as YAML 1.1 spells 2e-4
    assert repr(parse_yaml(text, name, key=None)) == repr(older.safe_load(with_points))


def doubling(first, line):
    return "\n".join([f"a0: &a0 {first}", *(line.format(n + 1, n) for n in range(9))])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (doubling("[x]", "a{0}: &a{0} [" + "*a{1}," * 9 + "]"), "128 KB"),
        (doubling("{x: 1}", "a{0}: &a{0} {{<<: [" + "*a{1}," * 9 + "]}}"), "128 KB"),
        (f"a: &a {'x' * 1000}\nb: [{'*a,' * 200}]", "128 KB"),
        (f"a: &a {'x' * 1000}\nb: [{'{*a : 1},' * 200}]", "128 KB"),
        ("#" * 2**17 + "\nsteps: 1", "128 KB"),
        ("rows: " + "[" * 30, "20 levels"),
        ("rows: &a [*a]", "20 levels"),
        ("rows: &a {<<: *a}", "20 levels"),
        (doubling("[]", "a{0}: &a{0} [[[*a{1}]]]"), "20 levels"),
        (f"extends: pairs-small\nmodel: {{{'a.' * 30}a: 1}}", "20 levels"),
        (f"extends: [{'quick-train,' * 40}]", "32 files"),
        ("batch_size: 100000", "batch_size is 100,000, but the limit is 4,096"),
        ("patch_size: 5000", "patch_size is 5,000, but the limit is 2,048"),
        (
            "steps: 9\nstages: [{start: 5, patch_size: 1024, batch_size: 65}]",
            "from step 5 on, but the limit is 67,108,864",
        ),
    ],
    ids=range(14),
)
def test_a_runaway_config_is_refused_with_its_limit(cli, tmp_path, text, limit):
    (tmp_path / "a.yaml").write_text(text)
    done = cli("train", "a.yaml", "--steps", 9)
    assert done.status == 1 and limit in done.err and done.err.count("\n") == 1


@pytest.mark.parametrize("command", ["train --attention ", "ablate --row a=", "profile "])
@pytest.mark.parametrize("name", ["window", "sliding", "tea"])
def test_a_runaway_window_is_refused_with_its_limit(cli, command, name):
    done = cli(*f"{command}{name}:window_size=999".split())
    assert done.status == 1 and "at most 16,384 pixels" in done.err and done.err.count("\n") == 1


def test_the_files_of_a_config_share_its_limit(tmp_path):
    (tmp_path / "base.yaml").write_text("#" * 50_000 + "\nsteps: 1")
    assert read_values({"extends": [tmp_path / "base.yaml"] * 2})[1] == {"steps": 1}
    with pytest.raises(ValueError, match="128 KB"):
        read_values({"extends": [tmp_path / "base.yaml"] * 3})


@pytest.mark.parametrize("text", ["window:shift=0,shift=1", "window:name=tea"])
def test_a_blocks_option_is_given_once(text):
    with pytest.raises(ValueError, match="given twice"):
        block(text)


WORDS = [
    *"[]{}:,=.-?|>#'\"~ \n\t\0",
    *(
        "&a ",
        "*a",
        "<<: ",
        ": ",
        "- ",
        "---\n",
        "%YAML 1.9\n",
        "!!int ",
        "!!bool ",
        "!!set ",
        "!x ",
    ),
    *("!!str ", "!!map ", "0", "1", "-1", "010", "1e999", ".nan", "0x", "+_", "9" * 30, "off", "é"),
    *("2024-13-45", '"\\UFFFFFFFF"', "~nobody/a", "x" * 300, "a::b", "f.py:A", "tea", "name"),
]
soup = st.lists(st.sampled_from(WORDS), max_size=8).map("".join)
keys = st.sampled_from([*AblationConfig.known_keys(), "extends", "model.dim", "rows.a"])
values = st.recursive(
    st.sampled_from(WORDS) | soup,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(keys | st.sampled_from(WORDS), inner).map("{{{0[0]}: {0[1]}}}".format)
    ),
    max_leaves=4,
)
seeded = budget(derandomize=True, database=None, deadline=None, max_examples=200)


def result_or_message(function):
    """The commands print a ValueError, or the system's word on a file, as one line."""
    try:
        assert function() is not None
    except (ValueError, OSError) as error:
        assert type(error) is ValueError or error.strerror
        assert str(error).strip()


@seeded
@given(st.dictionaries(keys, values, max_size=2), st.tuples(keys, values) | st.none())
def test_any_config_gives_a_result_or_a_message(tmp_path_factory, entries, override):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    text = "".join(f"{k}: {v}\n" for k, v in ({"steps": 1, "rows": "[tea]"} | entries).items())
    result_or_message(lambda: read(path, text, **settings(override and ["=".join(override)])))


@seeded
@given(st.binary(max_size=20) | st.text(max_size=20) | soup)
def test_any_text_is_parsed_or_gets_a_message(text):
    result_or_message(lambda: [parse_yaml(text, "the text")])


@seeded
@given(st.text(max_size=5) | soup, st.lists(st.tuples(st.sampled_from("ab"), values), max_size=2))
def test_any_block_gives_a_result_or_a_message(name, options):
    text = f"{name}:{','.join(map('='.join, options))}"
    result_or_message(lambda: block(text)["name"])
    result_or_message(lambda: rows([text, f"a={text}"]))
