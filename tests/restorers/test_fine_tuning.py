"""`train --init`."""

import json
import shutil

import pytest
import torch
import yaml

import attnzoo
import restorers
from attnzoo.testing import perturb
from restorers.user_blocks import load_block


def save_model(path, seed=0, attention="window"):
    torch.manual_seed(seed)
    sizes = {"scale": 2, "dim": 8, "depths": [2], "num_heads": 2}
    restorers.save(perturb(restorers.build("swinir-light", attention=attention, **sizes)), path)
    return path


@pytest.fixture
def tuning(tiny, tmp_path):
    """A config whose rate is too low to move the weights."""
    del tiny["model"]
    return tiny | {"init": save_model(tmp_path / "first.safetensors"), "lr": 1e-12}


def names(net):
    return [block["name"] for block in net.config["attention"]]


def test_a_run_starts_from_the_file(tuning, tmp_path):
    trained = restorers.train(tuning, tmp_path / "runs")
    assert trained.folder.parent.name == "swinir-light"
    wanted = restorers.load(tuning["init"]).state_dict()
    torch.testing.assert_close(trained.net.cpu().state_dict(), wanted)


@pytest.mark.parametrize("attention", ["tea", [{"name": "sliding", "window_size": 5}, "window"]])
def test_another_attention_keeps_the_trained_weights(attention, tuning, tmp_path, capsys):
    net = restorers.train(tuning, tmp_path / "runs", attention=attention).net.cpu()
    assert names(net) == (["tea"] * 2 if attention == "tea" else ["sliding", "window"])
    assert "carried" in capsys.readouterr().err
    for name, value in restorers.load(tuning["init"]).state_dict().items():
        if not name.endswith("attn.bias"):
            torch.testing.assert_close(net.state_dict()[name], value)


def test_the_weights_are_part_of_the_identity_and_their_path_is_not(tuning, tmp_path, capsys):
    out = tmp_path / "runs"
    restorers.train(tuning, out, attention="tea")
    restorers.train(tuning, out, attention="tea", init=shutil.copy(tuning["init"], tmp_path / "b"))
    assert "already trained" in capsys.readouterr().err
    save_model(tuning["init"], seed=1)
    with pytest.raises(ValueError, match="began from other weights"):
        restorers.train(tuning, out, attention="tea")


def test_a_run_can_be_redone_from_its_own_weights(tuning, tmp_path):
    first = restorers.train(tuning, tmp_path / "runs", lr=1e-2)
    again = restorers.train(tuning, tmp_path / "runs", init=first.folder, redo="swinir-light")
    torch.testing.assert_close(again.net.state_dict(), first.net.state_dict())


def test_a_run_from_before_an_option_existed_is_the_same_run(tiny, tmp_path, capsys):
    record = restorers.train(tiny, tmp_path / "runs").folder / "run.json"
    older = json.loads(record.read_text())
    del older["identity"]["init"], older["identity"]["model"]["img_range"]
    record.write_text(json.dumps(older))
    restorers.train(tiny, tmp_path / "runs")
    assert "already trained" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "teaformer"}, "the config's model is teaformer, but .* holds swinir-light"),
        ({"model": {"dim": 16}}, "don't fit swinir-light with the options given"),
        ({"init": "missing.pth"}, "no such checkpoint"),
        ({"init": ""}, "config key init"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(changes, message, tuning, tmp_path):
    with pytest.raises(ValueError, match=message):
        restorers.train(tuning | changes, tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_the_command_fine_tunes_an_official_file(cli, tiny, tmp_path):
    spandrel = pytest.importorskip("spandrel.architectures.SwinIR")
    sizes = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 8}
    theirs = spandrel.SwinIR(upscale=3, upsampler="pixelshuffledirect", **sizes)
    torch.save({"params_ema": theirs.state_dict()}, tmp_path / "official.pth")
    sets = ("--data", tiny["data"], "--test-data", tiny["test_data"], "--set", "patch_size=8")
    result = cli("train", "--init", "official.pth", "--attention", "tea", "--steps", 2, *sets)
    assert result.status == 0, result.err
    net = restorers.load(tmp_path / "runs/quick-finetune")
    assert (net.scale, names(net)) == (3, ["tea", "tea"])


def test_a_block_of_your_own_in_the_file_is_supplied(cli, tuning, block_file, tmp_path):
    block = f"{block_file}:RowAttention"
    save_model(tuning["init"], attention=load_block(block))
    del attnzoo.registry._blocks["rows.py:rowattention"]
    (tmp_path / "tune.yaml").write_text(yaml.dump(tuning | {"init": "first.safetensors"}))
    assert "supply it with --block" in cli("train", "tune.yaml").err
    assert cli("train", "tune.yaml", "--block", block, "--attention", "sliding").status == 0


def test_an_ablation_can_start_every_row_from_one_file(tuning, tmp_path, brief_timing):
    study = tuning | {"rows": ["window", "sliding"], "seeds": [0], "latency_size": 8}
    restorers.ablate(study, tmp_path / "runs", diagnostics=False)
    net, first = restorers.load(tmp_path / "runs/sliding"), restorers.load(tuning["init"])
    assert names(net) == ["sliding"] * 2
    torch.testing.assert_close(net.first.weight, first.first.weight)


def test_fine_tuning_keeps_the_files_task(tiny, tmp_path):
    model = tiny.pop("model") | {"preset": "swinir-light", "scale": 1}
    first = restorers.train(tiny, tmp_path / "a", model=model, task="denoising", test_sigma=20)
    tuned = restorers.train(tiny, tmp_path / "b", init=first.folder)
    assert (tuned.baseline_name, tuned.baseline) == ("identity", first.baseline)
    assert tuned.baseline_name == "identity"
