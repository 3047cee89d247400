import numpy as np
import pandas as pd
import pytest
from scipy import stats

import restorers
from restorers.ablation.report import compare
from restorers.training.step import TrainingStep

pytestmark = pytest.mark.usefixtures("brief_timing")


@pytest.fixture
def study(tiny):
    return tiny | {"steps": 2, "seeds": [0, 1], "rows": ["window", "sliding"], "latency_size": 8}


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
    with pytest.raises(FloatingPointError, match="leave out RowAttention"):
        restorers.ablate(study, tmp_path / "out", attention=f"{block_file}:RowAttention,window")
    assert len(list(tmp_path.glob("out/window/seed-*/model.safetensors"))) == 2


@pytest.mark.parametrize("seed", range(12))
def test_the_verdict_is_a_paired_t_test(seed):
    random = np.random.default_rng(seed)
    baseline = random.normal(30, 1, 2 + seed % 4)
    row = baseline + random.normal(0.1 * (seed % 3 - 1), 0.02, len(baseline))
    test, result = stats.ttest_rel(row, baseline), compare(pd.Series(row - baseline))
    clear = "better" if test.statistic > 0 else "worse"
    assert result["verdict"] == (clear if test.pvalue < 0.05 else "within noise")
    high = result["psnr_gain"] + result["psnr_gain_margin"]
    assert high == pytest.approx(test.confidence_interval().high)


def test_extra_rows_add_to_overridden_rows(study, tmp_path):
    options = {"rows": ["channel"], "extra_rows": {"w": "window"}, "seeds": 0}
    results = restorers.ablate(study, tmp_path / "out", **options).results
    assert list(results.attention) == ["bicubic", "channel", "w"]
