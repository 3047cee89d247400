import json
import subprocess
import sys

import pytest
import yaml

import attnzoo


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("command", [[], ["ablate"]])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "restorers", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: attnzoo" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pandas", "cv2"}


def test_the_default_ablation_runs_offline_into_runs(cli, tmp_path):
    small = ["--steps", 1, "--seed", 3, "--set", "model.dim=8", "--set", "model.depths=[1]"]
    result = cli("ablate", "--attention", "window", "--row", "w4=window:window_size=4", *small)
    assert result.status == 0
    labels = [line.split()[0] for line in result.out.splitlines()[2:5]]
    assert labels == ["identity", "window", "w4"]
    assert (tmp_path / "runs/quick-denoising/w4/seed-3/model.safetensors").exists()
    assert "Saved results.md" in result.err


def test_ablate_as_json(cli, tiny, tmp_path):
    study = tiny | {"rows": {"w8": "window"}, "baseline": "w8", "latency_size": 8}
    (tmp_path / "my study.yaml").write_text(yaml.dump(study))
    result = cli("ablate", "my study.yaml", "--attention", "sa, channel", "--seed", "4,5", "--json")
    report = strict_json(result.out)
    assert [row["attention"] for row in report["results"]] == ["bicubic", "sa", "channel"]
    assert [row["seed"] for row in report["runs"]] == [None, 4, 4, 5, 5]


def test_train_then_eval_and_profile_with_a_users_block(cli, tiny, tmp_path, block_file):
    (tmp_path / "a.yaml").write_text(yaml.dump(tiny))
    block = f"{block_file}:RowAttention"
    trained = cli("train", "a.yaml", "--out", "[red]", "--attention", f"{block}:drop=0.1", "--json")
    scores = strict_json(cli("eval", "[red]", "--data", "test", "--block", block, "--json").out)
    assert scores["psnr"] == strict_json(trained.out)["psnr"]
    assert [image["name"] for image in scores["sets"][0]["images"]] == ["3.png", "4.png"]
    assert "[red]" in cli("eval", "[red]", "--data", "test", "--block", block).out
    costs = strict_json(cli("profile", "[red]", block, "--size", "4x6", "--json").out)
    assert costs[0]["input_size"] == "1x3x4x6"
    assert costs[1]["macs"] == 24 * (4 * 180**2 + 2 * 6 * 180)


def test_eval_bicubic_on_set5(cli, public_data):
    result = cli("eval", "bicubic", "--data", public_data / "Set5/HR", "--scale", 4)
    assert result.out.splitlines()[-1].split() == ["bicubic", "Set5", "5", "28.431", "0.8113"]


def test_list_and_doctor(cli):
    listed = strict_json(cli("list", "--json").out)
    assert [block["name"] for block in listed["blocks"]] == attnzoo.names()
    assert attnzoo.info("hat").departures in [x["departures"] or None for x in listed["blocks"]]
    assert all(word in cli("list").out for word in ("skvsa", "swinir-light", "quick-ablation"))
    backends = strict_json(cli("doctor", "--device", "cpu", "--json").out)["backends"]
    assert backends["portable"] == {"runs": True, "reason": None, "failed_kernels": []}
    text = cli("doctor", "--device", "cpu").out
    assert all(name in text and (x["runs"] or x["reason"] in text) for name, x in backends.items())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ablat", "ablate"),
        ("ablate --step 3", "--steps"),
        ("ablate --attention slidng", "did you mean 'sliding'"),
        ("ablate --attention tea,tea", "two rows would be labelled 'tea'"),
        ("ablate --attention mine.py", "my_file.py:MyBlock"),
        ("ablate --attention mine.py:Mine", "no such block file"),
        ("ablate --row w=window:windw_size=4", "did you mean 'window_size'"),
        ("ablate --redo slidin", "did you mean 'sliding'"),
        ("ablate --set attention=3", "names of blocks"),
        ("ablate --set attention=[3]", "names of blocks"),
        ("ablate --seed x", "seeds"),
        ("ablate missing.yaml", "no such config file"),
        ("train quick-ablation", "a config for `ablate`"),
        ("train --set lr", "KEY=VALUE"),
        ("train --set model.dims=8", "did you mean 'dim'"),
        ("train --set model.dim=wide", "dim must be a whole number"),
        ("train --steps 0", "steps"),
        ("train --data ./nowhere/else", "no such folder"),
        ("train --device gpu", "use cpu, cuda"),
        ("train --device cuda:99", "no cuda:99 here"),
        ("eval bicubic", "--data"),
        ("eval bicubic --data photos-test", "needs a scale"),
        ("eval nothing --data photos-test", "no such checkpoint"),
        ("profile swinr", "did you mean 'swinir'"),
        ("profile tea --set model=x", "give it as NAME"),
        ("profile tea --size 3x", "--size"),
        ("profile tea --backend trition", "did you mean 'triton'"),
        ("profile sliding --size 8 --backend xformers --device cpu", "xformers backend can't run"),
    ],
)
def test_a_mistake_gets_one_line(cli, tmp_path, command, cause):
    result = cli(*command.split())
    assert result.status != 0
    assert result.out == ""
    assert len(result.err.splitlines()) == 1
    assert cause in result.err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --set model=restormer", "scale is 1"),
        ("ablate --attention window:window_size=4", "use --row LABEL="),
        ("profile swinir --set upsampler=[a]", "swinir: "),
        ("profile odd.py:Odd", "missing 1 required"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(cli, tmp_path, block_file, arguments, message):
    source = block_file.read_text().replace("RowAttention", "Odd")
    (tmp_path / "odd.py").write_text(source.replace("self, x", "self, x, mask"))
    result = cli(*arguments.split())
    assert result.status == 1
    assert message in result.err and result.err.count("\n") == 1
