import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import restorers
from restorers.ablation import measuring
from restorers.ablation.measuring import table_columns
from restorers.files import exclusive
from restorers.restoring.inference import Inference
from restorers.training.step import TrainingStep
from tests.restorers.launching import command, ranks, torchrun

pytestmark = pytest.mark.usefixtures("brief_timing", "no_page")


@pytest.fixture
def steps(monkeypatch):
    """The clean batch of every training step taken so far."""
    taken, original = [], TrainingStep.__call__

    def call(self, degraded, clean, lr, *arguments):
        if lr:  # a user's block is first tried with lr=0
            taken.append(clean.tolist())
        return original(self, degraded, clean, lr, *arguments)

    monkeypatch.setattr(TrainingStep, "__call__", call)
    return taken


def test_the_report_holds_what_eval_and_profile_give(study, tmp_path, photo, write_image):
    other = write_image(tmp_path / "=1+1|[b]" / "a.png", photo(8)).parent
    sets = [study["test_data"], other]
    restorers.ablate(study, tmp_path / "out", test_data=sets, baseline="sliding")
    results = pd.read_csv(tmp_path / "out/results.csv", index_col="attention")
    runs = pd.read_csv(tmp_path / "out/runs.csv")
    assert list(results.index) == ["bicubic", "window", "sliding"]
    assert len(runs) == 2 + 2 * 2 * 2

    scores = [restorers.evaluate(tmp_path / f"out/window/seed-{n}", sets) for n in (0, 1)]
    window = results.loc["window"]
    assert window.psnr == pytest.approx(np.mean([each.psnr for each in scores]))
    assert window.psnr_std == pytest.approx(np.std([each.psnr for each in scores], ddof=1))
    assert window.ssim_test == pytest.approx(np.mean([each.sets[0].ssim for each in scores]))
    assert window.psnr_gain == pytest.approx(window.psnr - results.psnr["sliding"], abs=1e-9)
    assert results.verdict["sliding"] == "baseline"
    assert results.psnr["bicubic"] == pytest.approx(
        restorers.evaluate("bicubic", sets, scale=2).psnr
    )
    cost = restorers.profile(tmp_path / "out/window/seed-0", size=8)
    for column in ("params", "macs", "backend", "dtype", "mode", "input_size"):
        assert window[column] == getattr(cost, column)
    assert (results.latency_ms > 0).all()

    assert set(runs.test_set) == {"test", "'=1+1|[b]"}
    assert r"PSNR =1+1\|\[b\]" in (tmp_path / "out/results.md").read_text()


def test_rows_share_a_seeds_batches_and_first_weights(study, tmp_path, steps):
    rows = {"a": "window", "b": "tea", "c": "swin"}
    runs = restorers.ablate(study, tmp_path / "out", rows=rows, device="cpu").runs
    by_seed_and_row = np.array(steps).reshape(2, 3, -1)
    assert (by_seed_and_row == by_seed_and_row[:, :1]).all()
    assert (by_seed_and_row[0] != by_seed_and_row[1]).any()
    assert list(runs.psnr[runs.attention == "a"]) == list(runs.psnr[runs.attention == "c"])


def test_only_what_is_missing_is_trained(study, tmp_path, steps):
    first = restorers.ablate(study, tmp_path / "out", seeds=0)
    assert set(first.results.verdict) == {"baseline", "needs 2 seeds"}
    assert len(steps) == 2 * 2
    second = restorers.ablate(study, tmp_path / "out", extra_rows={"dsa": "downsampled"})
    assert len(steps) == 2 * 3 * 2
    pd.testing.assert_frame_equal(second.runs[:3], first.runs)


def test_a_users_block_gets_a_row_and_an_edit_is_not_reused(study, tmp_path, block_file, steps):
    def ablate(**options):
        attention = f"window,{block_file}:RowAttention"
        table = restorers.ablate(study, tmp_path / "out", attention=attention, seeds=0, **options)
        return table.results.set_index("attention")

    first = ablate()
    # At 8×8, window 8 attends to 64 keys and this block to the 8 of its row.
    assert first.macs["window"] - first.macs["RowAttention"] == 2 * (2 * 64 * (64 - 8) * 8)

    block_file.write_text(block_file.read_text().replace("weights @ v", "weights @ k"))
    with pytest.raises(ValueError, match=r"code of rows\.py:\w+ was edited.*--redo RowAttention"):
        ablate()
    second = ablate(redo="RowAttention")
    assert len(steps) == 2 * 3
    assert second.psnr["RowAttention"] != first.psnr["RowAttention"]
    assert (tmp_path / "out/RowAttention/old-1-seed-0/model.safetensors").exists()


def test_an_edit_to_a_module_beside_the_block_counts(study, tmp_path, block_file):
    block_file.with_name("row_settings.py").write_text("SCALE = 0.25")
    source = block_file.read_text().replace("0.25", "SCALE")
    block_file.write_text("from row_settings import SCALE" + source)
    options = {"attention": [f"{block_file}:RowAttention"], "seeds": 0}
    for _ in range(2):
        restorers.ablate(study, tmp_path / "out", **options)
    block_file.with_name("row_settings.py").write_text("SCALE = 0.125")
    with pytest.raises(ValueError, match="was edited"):
        restorers.ablate(study, tmp_path / "out", **options)


def test_two_files_of_one_name_are_not_confused(study, tmp_path, block_file):
    (tmp_path / "rows.py").write_text(block_file.read_text().replace("0.25", "0.75"))
    rows = {"old": f"{block_file}:RowAttention", "new": f"{tmp_path / 'rows.py'}:RowAttention"}
    with pytest.raises(ValueError, match="old and new are different code under one name"):
        restorers.ablate(study, tmp_path / "out", rows=rows)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("k.mT", "k.mTT", r"rows\.py, line 15: AttributeError"),
        ("(weights @ v))", "(weights @ v))[:, 1:]", "must keep the shape"),
        ("import torch\n", "import torch as\n", r"SyntaxError.*line 2"),
        ("class RowAttention", "class RowAttn", "unknown nn.Module class 'RowAttention'"),
        ("self, dim,", "self, width,", "must take the channel count as `dim`"),
        ("(weights @ v))", "(weights @ v)), weights", "one tensor, not a tuple"),
        ("weights @ v", "weights @ v.view(-1, 8, 8, 8)", r"line 16: RuntimeError"),
        ("nn.Linear(dim, dim)", "nn.Linear(dim, dim).forward", "outside its state_dict"),
    ],
)
def test_a_faulty_block_is_named_before_any_training(
    study, tmp_path, block_file, old, new, message
):
    block_file.write_text(block_file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        restorers.ablate(study, tmp_path / "out", extra_rows={"mine": f"{block_file}:RowAttention"})
    assert not (tmp_path / "out").exists()


def test_a_row_that_diverges_does_not_cost_the_others(study, tmp_path, block_file):
    block_file.write_text(block_file.read_text().replace("0.25", "torch.nan"))
    with pytest.raises(ValueError, match=r"RowAttention failed: .* NaN") as raised:
        restorers.ablate(study, tmp_path / "out", attention=f"{block_file}:RowAttention,window")
    assert "So window stands in for RowAttention as the baseline." in raised.value.ablation.notes
    assert len(list(tmp_path.glob("out/window/seed-*/model.safetensors"))) == 2


def test_extra_rows_add_to_overridden_rows(study, tmp_path):
    options = {"rows": ["channel"], "extra_rows": {"w": "window"}, "seeds": 0}
    results = restorers.ablate(study, tmp_path / "out", **options).results
    assert list(results.attention) == ["bicubic", "channel", "w"]


def test_only_what_is_new_is_measured(study, tmp_path, monkeypatch, photo, write_image):
    calls, run_model = [], Inference.__call__

    def restore(self, image):
        calls.append("image")
        return run_model(self, image)

    def diagnose(*_):
        calls.append("diagnosis")
        return {"ntk": np.inf, "srga": 1.5}

    def measured(**changes):
        calls.clear()
        ablation = restorers.ablate(study, tmp_path / "out", diagnostics=True, **changes)
        return (calls.count("image"), calls.count("diagnosis")), ablation

    monkeypatch.setattr(Inference, "__call__", restore)
    monkeypatch.setattr(measuring, "table_columns", diagnose)
    # Two images are scored for each model, and cropped for bicubic and the first seed.
    counts, first = measured(seeds=0)
    assert counts == (3 * 2 * 2, 2)
    counts, again = measured(seeds=0)
    assert counts == (0, 0)
    pd.testing.assert_frame_equal(
        *(each.results.drop(columns="latency_ms") for each in (first, again)), check_exact=True
    )
    assert measured()[0] == (2 * 2, 0)
    assert measured(extra_rows={"c": "channel"})[0] == (2 * 2 + 2, 1)
    assert measured(seeds=0, test_data=shutil.copytree(study["test_data"], tmp_path / "b"))[0] == (
        0,
        0,
    )

    next(tmp_path.glob("out/window/seed-0/measured/scores-*")).write_text('{"means": {"ps')
    assert measured(seeds=0)[0] == (2, 0)
    shutil.copy(*(tmp_path / f"out/window/seed-{n}/model.safetensors" for n in (1, 0)))
    assert measured(seeds=0)[0] == (2 * 2, 1)
    assert measured(seeds=0, metrics=["mae"])[1].results.mae.notna().all()
    write_image(tmp_path / "test/4.png", photo(9))
    counts, edited = measured(seeds=0)
    assert counts == (3 * (2 + 1), 0)
    assert (
        edited.results.psnr[2]
        == restorers.evaluate(tmp_path / "out/sliding/seed-0", study["test_data"]).psnr
    )


def test_diagnostics_are_columns_and_a_block_without_them_keeps_its_row(
    study, tmp_path, block_file, page
):
    refusal = "        assert len(x) <= 2, 'a <big> batch'\n        q, k, v ="
    block_file.write_text(block_file.read_text().replace("        q, k, v =", refusal))
    rows = {"sliding": {"name": "sliding", "window_size": 3}, "mine": f"{block_file}:RowAttention"}
    ablation = restorers.ablate(study, tmp_path / "out", rows=rows, seeds=3, diagnostics=True)
    _, sliding, mine = ablation.results.to_dict("records")

    def fresh(seed):
        torch.manual_seed(seed)
        return restorers.build("teaformer-light", **study["model"], attention=rows["sliding"])

    expected = table_columns(restorers.load(tmp_path / "out/sliding"), fresh, "cpu")
    assert {key: sliding[key] for key in expected} == pytest.approx(expected)
    assert (sliding["window_size"], sliding["symmetries"]) == ("3", "translation")
    assert np.isnan([mine[key] for key in expected]).all() and mine["psnr"] > 0
    assert "mine could not be diagnosed" in ablation.notes[-1]
    assert "line 14: AssertionError: a &lt;big&gt; batch" in page()


def test_a_misspelt_symmetry_does_not_cost_the_table(study, tmp_path, block_file, capsys):
    block_file.write_text(f"{block_file.read_text()}\nRowAttention.symmetries = ['shift']\n")
    ablation = restorers.ablate(
        study, tmp_path / "out", rows=[f"{block_file}:RowAttention"], seeds=0
    )
    assert ablation.results.symmetries[1] == ""
    assert "unknown symmetry 'shift'" in capsys.readouterr().err


def test_a_denoiser_is_compared_with_its_noisy_input(study, tmp_path, page):
    study |= {"task": "denoising", "test_sigma": [15, 50], "val_data": study["test_data"]}
    study["model"] |= {"preset": "teaformer-light", "scale": 1, "in_channels": 1}
    ablation = restorers.ablate(study, tmp_path / "out", seeds=0)
    assert list(ablation.results.attention) == ["identity", "window", "sliding"]
    scores = restorers.evaluate(tmp_path / "out/sliding", study["test_data"])
    assert list(ablation.runs.psnr[-2:]) == [each.psnr for each in scores.sets]
    assert ablation.results["psnr_test σ15"][0] == pytest.approx(20 * np.log10(255 / 15), abs=0.5)
    for words in ("grey Gaussian denoising", "On test σ50", "Validation PSNR", scores.protocol):
        assert words in page()
    assert "bicubic" not in page() and page().count("<span>identity</span>") == 2  # in tables
    with pytest.raises(ValueError, match="'identity' is taken"):
        restorers.ablate(study, tmp_path / "out", rows={"identity": "window"})

    tuning = {key: study[key] for key in study.keys() - {"task", "test_sigma", "model"}}
    tuning |= {"init": tmp_path / "out/sliding", "rows": ["tea"], "seeds": 0}
    tuned = restorers.ablate(tuning, tmp_path / "tuned")
    assert set(tuned.runs.test_set) == {"test σ15", "test σ50"}


def test_dual_pixel_scenes_are_reported_by_part_but_counted_once(
    study, tmp_path, photo, write_image, page
):
    root = tmp_path / "DPDD"
    for index, split in enumerate(["train"] * 2 + ["test"] * 3):
        sharp = photo(index).astype(np.uint16) * 257
        write_image(root / f"{split}_c/target/{index}.png", sharp)
        for view, shift in (("l", 1), ("r", -1)):
            write_image(root / f"{split}_{view}/source/{index}.png", np.roll(sharp, shift, 1))
    np.save(root / "indoor_labels.npy", [2])
    np.save(root / "outdoor_labels.npy", [1, 3])
    model = {"dim": 8, "depths": [1, 1], "refinement_depth": 1, "num_heads": [1, 1]}
    study |= {"model": model | {"in_channels": 6, "dual_pixel": True}, "task": "dual-pixel"}
    study |= {"data": root, "test_data": root, "metrics": ["mae"], "rows": ["channel"]}
    ablation = restorers.ablate(study, tmp_path / "out", seeds=0)
    (scores,) = restorers.evaluate(tmp_path / "out/channel", root, metrics="mae").sets
    by_set = ablation.sets[ablation.sets.attention == "channel"]
    assert dict(zip(by_set.test_set, by_set.mae, strict=True)) == {
        each.name: each.mae for each in (scores, *scores.parts)
    }
    assert (ablation.results.psnr[1], list(ablation.runs.test_set)) == (scores.psnr, ["DPDD"] * 2)
    assert "DPDD outdoor" in page() and "MAE ↓" in page()


@pytest.fixture
def arguments(study, tmp_path):
    (tmp_path / "a.yaml").write_text(yaml.dump(study))
    return ["ablate", tmp_path / "a.yaml", "--device", "cpu", "--out", tmp_path / "out"]


def test_torchrun_shares_the_runs_out_and_gives_the_same_table(arguments, study, tmp_path):
    (launcher,) = torchrun(*arguments, "--json")
    assert launcher.wait() == 0, launcher.err
    printed, alone = json.loads(launcher.out), restorers.ablate(study, tmp_path / "alone")
    for column in ("psnr", "ssim", "psnr_gain", "macs"):
        values = [row[column] for row in printed["results"]]
        assert values == pytest.approx(list(alone.results[column]), abs=1e-5)
    for once in ("window, seed 0: ", "sliding, seed 1: ", "Training data", "Measuring", "Saved"):
        assert sum(once in line for line in launcher.err.splitlines() if "loss" not in line) == 1


WAIT_FOR_THE_OTHER = """
        here = pathlib.Path(__file__).parent
        if here.with_name("out").exists():  # so, past the trial
            (here / f"rank-{os.environ['RANK']}").touch()
            while len(list(here.glob("rank-*"))) < 2:
                time.sleep(0.05)
            if os.environ["RANK"] == "1":
                {fault}
        q, k, v ="""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("x = x * torch.nan", "RowAttention failed"),
        ("raise KeyError('mine')", "KeyError"),
        ("os._exit(1)", "another process of this job has stopped"),
    ],
)
def test_a_fault_in_one_process_ends_them_all(arguments, tmp_path, block_file, fault, message):
    """Each process trains one seed: neither can go on until the other has taken a run."""
    source = block_file.read_text().replace("        q, k, v =", WAIT_FOR_THE_OTHER)
    block_file.write_text("import os, pathlib, time" + source.replace("{fault}", fault))
    with ranks(2, command, *arguments, "--attention", f"{block_file}:RowAttention") as children:
        assert [child.wait() for child in children] == [1, 1]
        assert message in children[0].err
    assert len(list(tmp_path.glob("out/RowAttention/seed-*/model.safetensors"))) == 1
    assert not (tmp_path / "out/results.csv").exists()


def test_a_folder_in_use_is_refused_by_every_process(arguments, tmp_path):
    with exclusive(tmp_path / "out"), ranks(2, command, *arguments) as children:
        assert all(child.wait() == 1 and "in use" in child.err for child in children)
