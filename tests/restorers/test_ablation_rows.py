"""Fair rows: the same start, the same size, each row's best setting, and enough seeds."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import attnzoo
import restorers
from restorers.ablation.config import AblationConfig
from restorers.ablation.scheduler import Plan
from restorers.training.config import Training
from restorers.training.schedule import learning_rate

pytestmark = pytest.mark.usefixtures("brief_timing", "no_page", "own_registry")


class Joined(nn.Module):
    """`global` without positions, in one head."""

    def __init__(self, dim):
        super().__init__()
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def project(self, x):
        return self.qkv(x).chunk(3, -1)

    def forward(self, x):
        return self.proj(F.scaled_dot_product_attention(*self.project(x.flatten(1, 2)))).view_as(x)


class Apart(Joined):
    def __init__(self, dim):
        nn.Module.__init__(self)
        self.q, self.k, self.v, self.proj = (nn.Linear(dim, dim) for _ in range(4))

    def project(self, x):
        return self.q(x), self.k(x), self.v(x)


class SetsItsOwn(Joined):
    def __init__(self, dim):
        super().__init__(dim)
        self.proj.weight.data.fill_(0.5)
        nn.init.ones_(self.qkv.bias)
        self.position = nn.Linear(2, 3)


def small(attention, **options):
    torch.manual_seed(0)
    options = {"dim": 8, "depths": [2], "num_heads": 1} | options
    return restorers.build("swinir-light", attention=attention, **options)


@pytest.mark.parametrize("plain", [Joined, Apart])
def test_a_plain_module_starts_as_ours_and_ties(plain, study, tmp_path):
    attnzoo.register("plain")(plain)
    rows, x = (
        {"ours": {"name": "global", "position": "none"}, "plain": "plain"},
        torch.rand(1, 3, 6, 6),
    )
    torch.testing.assert_close(*(small(block)(x) for block in rows.values()))
    results = restorers.ablate(study, tmp_path / "out", rows=rows, steps=10).results
    assert abs(results.psnr_gain[2]) < 1e-3


def test_weights_that_a_module_sets_are_kept():
    attnzoo.register("own")(SetsItsOwn)
    ours, own = (small(name).blocks()[0] for name in ("window", "own"))
    assert (own.proj.weight == 0.5).all() and own.proj.bias.any() and own.position.bias.any()
    assert torch.equal(own.qkv.weight, ours.qkv.weight) and (own.qkv.bias == 1).all()


def test_a_short_list_repeats_and_its_windows_still_shift():
    blocks = small(["window", "channel"], depths=[3, 3]).blocks()
    assert [attnzoo.spec(block)["name"] for block in blocks] == ["window", "channel"] * 3
    assert [block.shift for block in blocks[::2]] == [0, 4, 0]


@pytest.mark.parametrize("match", ["params", "macs"])
@pytest.mark.parametrize(
    "model",
    [
        {"preset": "swinir-light", "dim": 24, "depths": [2], "num_heads": 2},
        {"preset": "restormer", "dim": 16, "depths": [1, 1], "num_heads": [1, 2]}
        | {"refinement_depth": 0},
    ],
)
def test_match_sizes_each_row_to_the_baseline(match, model, tmp_path):
    rows = {name: name for name in ("window", "sliding", "none")} | {"mix": ["window", "channel"]}
    rows["w4"] = {"name": "window", "window_size": 4}
    rows["own"] = {"name": "conv", "set": {"model": {"dim": 8}}}
    rows["mix"] = rows["mix"] + ["linear"] * (model["preset"] == "restormer")
    plan = Plan(AblationConfig(model=model, rows=rows, match=match, steps=1), tmp_path)
    nets = {label: plan.run(label, 3).build() for label in rows}
    assert nets.pop("own").config["dim"] == 8 and plan.settings("window") == {}
    sizes = [
        net.macs(64, 64) if match == "macs" else sum(x.numel() for x in net.parameters())
        for net in nets.values()
    ]
    assert sizes == pytest.approx([sizes[0]] * 5, rel=0.02)
    # A wider feed-forward leaves the other weights as the baseline has them.
    w8, w4 = (nets[label].layers()[-1].feed_forward.fc1.weight for label in ("window", "w4"))
    assert len(w4) > len(w8) and torch.equal(w4[: len(w8)], w8)


def test_a_row_that_cant_match_is_named(study, tmp_path):
    with pytest.raises(ValueError, match="global can't match the baseline's"):
        restorers.ablate(study, tmp_path, rows=["none", "global"], match="macs", latency_size=512)


def test_rows_sweep_and_set(study, tmp_path):
    rows = {
        "s": {"name": "sliding", "sweep": {"window_size": [3, 5], "set.lr": [0.01]}},
        "mix": {"name": ["window", "none"], "set": {"patch_size": 12, "model.dim": 4, "steps": 3}},
    }
    ablation = restorers.ablate(study, tmp_path / "out", rows=rows, seeds=0)
    labels = ["s window_size=3, lr=0.01", "s window_size=5, lr=0.01", "mix"]
    assert list(ablation.results.attention[1:]) == labels
    assert list(ablation.results.settings[2:]) == ["lr=0.01", "patch_size=12, dim=4, steps=3"]
    alone = {key: study[key] for key in ("model", "data", "test_data", "batch_size", "lr")}
    alone |= {"attention": ["window", "none"], "patch_size": 12, "steps": 3, "model.dim": 4}
    keys = {key: alone.pop(key) for key in ("attention", "model.dim")}
    assert ablation.results.psnr[3] == restorers.train(alone, tmp_path / "one", **keys).scores.psnr
    assert "patch\\_size=12" in (tmp_path / "out/results.tex").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rows": {"a": {"name": "tea", "set": {"data": "x"}}}}, "`set` in a: unknown key 'data'"),
        ({"rows": {"a": {"name": "tea", "set": {"model.scale": 3}}}}, "can't change model.scale"),
        ({"rows": {"a": {"name": "tea", "set": {"lr": -1}}}}, "a: config key lr: input should be"),
        ({"rows": {"a": {"name": "tea", "set": 3}}}, "`set` takes keys and values"),
        ({"rows": {"a": {"name": "tea", "sweep": {"grid": 2}}}}, "must give a list for each key"),
        ({"rows": {"a": {"name": "tea", "sweep": {"grid": [2, 2]}}}}, "two rows would be"),
        ({"rows": {"a": {"sweep": dict.fromkeys("abcdef", [0] * 99)}}}, "the limit is 256"),
        ({"rows": {"a": {"name": ["tea", "conv"], "grid": 2}}}, "each takes its options"),
        ({"rows": {"a": {"grid": 2}}}, "a block is a name"),
        ({"tune": {"lr": [0.1]}}, "`tune` needs `val_data`"),
        ({"tune": {"window_size": [3]}}, "`tune`: unknown key 'window_size'"),
        ({"diagnostics": ["ntk", "psnr"]}, "'equivariance', 'ntk' or 'srga'"),
    ],
)
def test_a_mistake_is_named_before_any_training(study, tmp_path, keys, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        restorers.ablate(study | keys, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_tune_takes_each_rows_best_on_validation(study, tmp_path, photo, write_image):
    val = write_image(tmp_path / "val/a.png", photo(12)).parent
    rows = {"window": "window", "fixed": {"name": "none", "set": {"lr": 0.02}}}
    rates, out = [1e-6, 1e30, 3e-3, 1.0], tmp_path / "out"
    study |= {"rows": rows, "tune": {"lr": rates}, "steps": 4}
    with pytest.raises(ValueError, match="would choose on test images"):
        restorers.ablate(study, out, val_data=study["test_data"])
    results = restorers.ablate(study, out, val_data=val).results
    rates.remove(1e30)  # it diverges, and only drops out
    best = max(rates, key=lambda lr: restorers.evaluate(out / f"tuning/lr={lr}/window", val).psnr)
    assert list(results.settings[1:]) == [f"lr={best}", "lr=0.02"]
    assert json.loads((out / "window/seed-1/run.json").read_text())["config"]["lr"] == best
    assert list(results.seeds[1:]) == [2, 2] and not list(out.glob("tuning/*/fixed"))


def test_resolve_adds_seeds_until_the_gain_would_show(study, tmp_path):
    def ablate(**keys):
        return restorers.ablate(study, tmp_path / "out", seeds=[1], **keys)

    limited = ablate(resolve=1e-9, max_seeds=5)
    assert limited.study.seeds == [1, 0, 2, 3, 4]
    assert any("5 seeds are too few to find 1e-09 dB for sliding" in x for x in limited.notes)
    assert ablate(resolve=100).study.seeds == [1, 0, 2]
    wanted = limited.results.detectable_gain[2] * 1.001
    enough = ablate(resolve=wanted)
    assert enough.results.detectable_gain[2] <= wanted and "too few" not in " ".join(enough.notes)


def test_a_note_names_a_row_whose_windows_all_lay_at_a_border(study, tmp_path):
    rows = {"hat": {"name": "overlapping", "window_size": 4, "sweep": {"set.patch_size": [8, 9]}}}
    notes = " ".join(restorers.ablate(study, tmp_path / "out", rows=rows, seeds=0).notes)
    assert "patches of hat patch_size=8, every" in notes and "raise patch_size to 12" in notes


class Idle(Joined):
    def __init__(self, dim):
        super().__init__(dim)
        self.temperature = nn.Parameter(torch.ones(1))


class Tempered(attnzoo.QKVAttention):
    def __init__(self, dim):
        super().__init__(dim)
        self.temperature = nn.Parameter(torch.ones(1))

    def attend(self, q, k, v):
        return attnzoo.ops.sliding_attention(q, k, v, 3, scale=self.temperature)


def test_a_weight_without_a_gradient_is_named_and_a_learned_scale_trains(study, tmp_path):
    attnzoo.register("idle")(Idle), attnzoo.register("tempered")(Tempered)
    with pytest.raises(ValueError, match=r"idle: .*attn\.temperature gets no gradient"):
        restorers.ablate(study, tmp_path / "out", rows=["window", "idle"])
    assert not (tmp_path / "out").exists()
    restorers.ablate(study, tmp_path / "out", rows=["tempered"], seeds=0)
    assert restorers.load(tmp_path / "out/tempered").blocks()[0].temperature != 1


def test_blank_and_exact_images_leave_the_scores_finite(study, tmp_path, write_image):
    plain = restorers.ablate(study, tmp_path / "out").results
    white = np.full((48, 48, 3), 255, np.uint8)
    write_image(tmp_path / "test/white.png", white)
    ablation = restorers.ablate(study, tmp_path / "out")
    pd.testing.assert_series_equal(ablation.results.psnr_gain, plain.psnr_gain)
    assert any("left out: white" in note for note in ablation.notes)
    white[0, 0] = 254  # in the border, which is not scored
    write_image(tmp_path / "test/white.png", white)
    ablation = restorers.ablate(study, tmp_path / "out")
    assert np.isfinite(ablation.results[["psnr", "psnr_gain"]]).all(axis=None)
    assert any(re.search("counts as 100 dB.*: white", note) for note in ablation.notes)


def test_a_row_that_raises_is_marked_and_the_others_finish(cli, study, tmp_path, block_file, page):
    fault = "        assert not (self.training and pathlib.Path('out').exists())\n        q, k, v ="
    source = block_file.read_text().replace("        q, k, v =", fault)
    block_file.write_text("import pathlib" + source)
    rows = {"window": "window", "mine": f"{block_file}:RowAttention", "none": "none"}
    (tmp_path / "a.yaml").write_text(yaml.dump(study | {"rows": rows}, sort_keys=False))
    done = cli("ablate", "a.yaml", "--out", "out")
    assert done.status == 1 and re.search(r"error: mine failed: .*line 14: Assert", done.err)
    assert re.search(r"mine +failed", done.out) and "nan" not in done.out
    results = pd.read_csv(tmp_path / "out/results.csv", index_col="attention")
    assert results.verdict["mine"] == "failed" and list(results.seeds[1:3]) == [2, 2]
    assert ">failed<" in page() and "failed \\\\" in (tmp_path / "out/results.tex").read_text()


def test_a_users_block_is_also_timed_compiled(study, tmp_path, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda x, **keys: compile_(x, backend=backend, **keys))
    attnzoo.register("plain")(Joined)
    keys = {"rows": ["window", "plain"], "seeds": 0, "compile": True}
    results = restorers.ablate(study, tmp_path / "out", device="cpu", **keys).results
    assert list(results.compiled_latency_ms > 0) == [False, False, True] and len(graphs) == 1
    for file in ("results.md", "results.tex"):
        header, ours, plain = (
            next(
                x for x in (tmp_path / "out" / file).read_text().splitlines() if re.match(start, x)
            )
            for start in (r"\W*attention", r"\W*window", r"\W*plain")
        )
        assert "compiled" in header and " cpu " in ours and " torch " in plain


@pytest.mark.parametrize("steps", [1, 5, 100, 1999])
def test_a_run_shorter_than_its_warm_up_still_reaches_its_rate(steps):
    config = Training(steps=steps, warmup_steps=2000, constant_steps=50_000, lr=0.1)
    rates = [learning_rate(config, step) for step in range(steps)]
    assert max(rates) == pytest.approx(0.1) and (steps < 100 or rates[-1] < 1e-3)
