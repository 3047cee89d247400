import copy
import errno
import io
import os
import signal
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import attnzoo
import restorers
from restorers.files import exclusive
from restorers.losses import LOSSES
from restorers.models.checkpoint import read_checkpoint
from restorers.training.config import TrainConfig, Training
from restorers.training.run import Run
from restorers.training.schedule import learning_rate
from restorers.training.step import TrainingStep
from restorers.training.store import last_checkpoint
from restorers.user_blocks import load_block
from tests.restorers.runs import (
    board_of,
    call_before_step,
    column,
    crash,
    log_of,
    same_weights,
    saved_step,
)


@pytest.fixture
def before_step(monkeypatch):
    return partial(call_before_step, patch=monkeypatch.setattr)


def test_the_step_is_plain_adamw_with_a_moving_average(tiny):
    torch.manual_seed(0)
    net = restorers.build("swinir-light", **tiny["model"] | {"image_skip": False})
    plain, average = copy.deepcopy(net), copy.deepcopy(net)
    optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.99), weight_decay=0.1)
    step = TrainingStep(net, weight_decay=0.1, clip_norm=0.5)
    for lr, ema in [(1e-3, 0.0), (3e-3, 0.5), (2e-3, 0.9)]:
        degraded, clean = (torch.randint(256, (2, 3, n, n), dtype=torch.uint8) for n in (8, 16))
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        loss = (plain(degraded.float() / 255) - clean.float() / 255).abs().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        for mean, weight in zip(average.parameters(), plain.parameters(), strict=True):
            mean.data = ema * mean.data + (1 - ema) * weight.data
        torch.testing.assert_close(step(degraded, clean, lr, ema), loss)
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    torch.testing.assert_close(step.ema_weights(), dict(average.state_dict()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("memory", [{}, {"accumulate": 2, "recompute": True}])
def test_a_replayed_step_follows_the_eager_one(tiny, memory):
    torch.manual_seed(0)
    net = restorers.build("swinir-light", **tiny["model"] | {"dim": 32}).cuda()
    eager, graphed = (
        TrainingStep(copy.deepcopy(net), cuda_graphs=False),
        TrainingStep(net, **memory),
    )
    for index in range(8):
        degraded = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8, device="cuda")
        clean = degraded.repeat_interleave(2, 2).repeat_interleave(2, 3)
        losses = [step(degraded, clean, 1e-3, index / 10) for step in (graphed, eager)]
        torch.testing.assert_close(*losses, rtol=0.02, atol=0)
    assert (graphed.mode, eager.mode) == ("graph", "eager")
    graphed(degraded, clean, lr=1e-3, ema=0.0)
    torch.testing.assert_close(graphed.ema_weights(), dict(net.state_dict()))
    before = copy.deepcopy(net)
    graphed(degraded, clean, lr=0.0)
    assert same_weights(net, before)


def test_the_learning_rate_warms_up_then_follows_torchs_cosine():
    config = Training(steps=12, lr=1e-3, min_lr=1e-5, warmup_steps=2)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, 1e-5)
    assert [learning_rate(config, step) for step in (0, 1)] == [5e-4, 1e-3]
    for step in range(2, 12):
        assert learning_rate(config, step) == pytest.approx(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()


def test_the_learning_rate_can_be_held_before_it_falls():
    held = Training(steps=15, lr=1e-3, warmup_steps=2, constant_steps=3)
    plain = Training(steps=10, lr=1e-3)
    expected = [5e-4] + [1e-3] * 4 + [learning_rate(plain, step) for step in range(10)]
    assert [learning_rate(held, step) for step in range(15)] == expected


def batch(count):
    return [torch.randint(256, (count, 3, n, n), dtype=torch.uint8) for n in (8, 16)]


@pytest.mark.parametrize("passes", [2, 9])
def test_accumulated_passes_give_the_whole_batchs_gradient(tiny, passes):
    torch.manual_seed(0)
    net, images = restorers.build("swinir-light", **tiny["model"]), batch(5)
    whole, split = TrainingStep(copy.deepcopy(net)), TrainingStep(net, accumulate=passes)
    sizes = []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    torch.testing.assert_close(split(*(x / 255 for x in images), 1e-3), whole(*images, 1e-3))
    assert sizes == {2: [3, 2], 9: [1] * 5}[passes]
    for ours, theirs in zip(net.parameters(), whole.net.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-8, rtol=1e-4)


@pytest.mark.parametrize("attention", [*attnzoo.names(), "dropout"])
def test_recomputing_keeps_less_and_changes_nothing(tiny, block_file, attention):
    if attention == "dropout":
        attention = {"name": load_block(f"{block_file}:RowAttention"), "drop": 0.5}
    kept, nets = [], []

    def keep(tensor):
        kept[-1] += tensor.numel()
        return tensor

    for recompute in (False, True):
        torch.manual_seed(0)
        nets.append(restorers.build("teaformer-light", **tiny["model"], attention=attention))
        step = TrainingStep(nets[-1], recompute=recompute)
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            step(*batch(2), 1e-3)
        step(*batch(2), 1e-3)
    assert same_weights(*nets)
    assert kept[1] < 0.7 * kept[0]


def test_tritons_kernels_can_be_recomputed(tiny, device):
    pytest.importorskip("triton")
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(0)
        net = restorers.build("teaformer-light", **tiny["model"] | {"depths": [1]}).to(device)
        with attnzoo.use_backend("triton"):
            TrainingStep(net, recompute=recompute)(*(x.to(device) for x in batch(1)), 1e-3)
        gradients.append([weight.grad for weight in net.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0.02)


def test_bfloat16_is_a_choice_and_part_of_the_run(tiny, tmp_path):
    plain, mixed = (
        restorers.train(tiny, tmp_path / name, precision=name, device="cpu")
        for name in ("float32", "bfloat16")
    )
    assert not same_weights(plain.net, mixed.net)
    assert mixed.scores.psnr == pytest.approx(plain.scores.psnr, abs=0.05)
    with pytest.raises(ValueError, match='precision was "float32", now "bfloat16"'):
        restorers.train(tiny, tmp_path / "float32", precision="bfloat16")


def test_a_loss_is_one_entry_and_part_of_the_run(tiny, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="unknown loss 'huber'"):
        restorers.train(tiny, tmp_path / "huber", loss="huber")
    monkeypatch.setitem(LOSSES, "huber", torch.nn.HuberLoss)
    l1, huber = (restorers.train(tiny, tmp_path / name, loss=name) for name in ("l1", "huber"))
    assert 0 < column(huber.folder, "loss")[4] < column(l1.folder, "loss")[4] / 2
    with pytest.raises(ValueError, match='loss was "huber", now "l1"'):
        restorers.train(tiny, tmp_path / "huber")


def test_tensorboard_has_the_log_and_pictures(tiny, tmp_path):
    config = tiny | {"val_data": tiny["test_data"], "val_every": 2, "log_every": 1}
    shown = restorers.train(config, tmp_path / "on", device="cpu")
    for tag, key in [("train/loss", "loss"), ("train/lr", "lr"), ("validation/psnr", "val_psnr")]:
        points = {point.step: point.value for point in board_of(shown.folder, tag=tag)}
        assert points == pytest.approx(column(shown.folder, key))
    pictures = board_of(shown.folder, "Images", "samples/input, output, target")
    assert [picture.step for picture in pictures] == [2, 4]
    sheet = np.asarray(Image.open(io.BytesIO(pictures[-1].encoded_image_string)), float)
    assert sheet.shape == (2 * 16, 3 * 16, 3)
    assert all(
        0 < abs(part - sheet[:, 32:]).mean() < 15 for part in (sheet[:, :16], sheet[:, 16:32])
    )
    hidden = restorers.train(config, tmp_path / "off", device="cpu", tensorboard=False)
    assert not list(hidden.folder.glob("events*"))
    assert same_weights(hidden.net, shown.net)


def test_a_short_run_on_real_photos_beats_bicubic(tmp_path):
    model = {"dim": 16, "depths": [1], "scale": 2}
    options = {"steps": 300, "patch_size": 16, "batch_size": 8, "lr": 4e-3}
    trained = restorers.train(out=tmp_path, attention="window", model=model, **options)
    assert trained.scores.psnr > trained.baseline.psnr + 0.2


@pytest.mark.parametrize("attention", ["tea", "with dropout"])
def test_a_broken_run_ends_on_the_same_weights(tiny, tmp_path, block_file, before_step, attention):
    if attention == "with dropout":
        attention = {"name": f"{block_file}:RowAttention", "drop": 0.5}
    stages = [{"start": 5, "patch_size": 12, "batch_size": 1}]
    config = tiny | {"steps": 9, "checkpoint_every": 2, "log_every": 1, "stages": stages}
    whole = restorers.train(config, tmp_path / "whole", attention=attention, device="cpu")
    for steps_until_crash in (2, 4, 6):
        before_step(steps_until_crash, crash)
        with pytest.raises(RuntimeError, match="power cut"):
            restorers.train(config, tmp_path / "broken", attention=attention, device="cpu")
    assert saved_step(tmp_path / "broken/teaformer-light/seed-0") == 6
    resumed = restorers.train(config, tmp_path / "broken", attention=attention, device="cpu")
    assert same_weights(resumed.net, whole.net)
    losses = [[(x["step"], x["loss"]) for x in log_of(run.folder)] for run in (resumed, whole)]
    assert losses[0] == losses[1]


def test_ctrl_c_saves_first(tiny, tmp_path, before_step):
    before_step(3, lambda _: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            restorers.train(tiny, tmp_path / "out")
    finally:
        signal.signal(signal.SIGINT, before)
    assert saved_step(tmp_path / "out/teaformer-light/seed-0") == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 2e-3}, r"\(lr was 0.001, now 0.002\)"),
        ({"model.dim": 16}, "model.dim was 8, now 16"),
        ({"attention": "sliding"}, r'\(model.attention.name was "tea", now "sliding"\)'),
        ({"attention": {"name": "tea", "grid": 2}}, r"\(model.attention.grid was 4, now 2\)"),
        ({"data": "photos-train"}, "training data: 7 added, such as brick.png"),
    ],
)
def test_a_changed_config_is_named_and_the_old_run_kept(tiny, tmp_path, change, message):
    folder = restorers.train(tiny, tmp_path / "out").folder
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match=message):
        restorers.train(tiny, tmp_path / "out", **change)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_identity_is_the_images_not_their_place(tiny, tmp_path, before_step, photo, write_image):
    first = restorers.train(tiny, tmp_path / "out")
    moved = (tmp_path / "train").rename(tmp_path / "moved")
    before_step(1, crash)
    harmless = {"data": moved, "test_data": [], "log_every": 1, "attention": "TEA"}
    assert same_weights(restorers.train(tiny, tmp_path / "out", **harmless).net, first.net)
    write_image(moved / "1.png", photo(9))
    with pytest.raises(ValueError, match=r"1 changed, such as 1\.png"):
        restorers.train(tiny, tmp_path / "out", **harmless)


@pytest.fixture
def begun(tiny, tmp_path, before_step):
    """`begun(**record)` leaves a run at step 2, with `record` in the place of its precision."""

    def begin(**record):
        before_step(3, crash)
        with pytest.raises(RuntimeError, match="power cut"):
            restorers.train(tiny, tmp_path / "out", checkpoint_every=2, device="cpu")
        run = Run(TrainConfig(**tiny), tmp_path / "out")
        path = run.folder / "checkpoint.safetensors"
        position = read_checkpoint(path)[0]["training"]
        assert position.pop("precision") == "float32"
        restorers.save(restorers.load(path), path, training=position | record)
        return run

    return begin


def precision_on(card, run, monkeypatch):
    properties = SimpleNamespace(major={"cpu": None, "T4": 7, "A100": 8}[card])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    return last_checkpoint(run, torch.device("cpu" if card == "cpu" else "cuda"))[0].precision


def test_a_run_records_the_precision_that_its_card_has(tiny, tmp_path, monkeypatch):
    run = Run(TrainConfig(**tiny), tmp_path)
    found = [precision_on(card, run, monkeypatch) for card in ("cpu", "T4", "A100")]
    assert found == ["float32", "float32", "bfloat16"]


@pytest.mark.parametrize(
    ("record", "by_card"),
    [
        ({"precision": "float32"}, ["float32", "float32", "float32"]),
        ({"precision": "bfloat16"}, [None, None, "bfloat16"]),
        ({"accelerated": False}, ["float32", "float32", "float32"]),
        ({"accelerated": True}, [None, "float32", "bfloat16"]),
    ],
)
def test_a_run_goes_on_in_its_precision_or_not_at_all(begun, monkeypatch, record, by_card):
    run = begun(**record)
    for card, precision in zip(("cpu", "T4", "A100"), by_card, strict=True):
        with nullcontext() if precision else pytest.raises(ValueError, match="began on a GPU"):
            assert precision_on(card, run, monkeypatch) == precision


def test_two_runs_cannot_share_a_folder(tiny, tmp_path):
    with exclusive(tmp_path / "out/teaformer-light/seed-0"):
        for redo in ((), "teaformer-light"):
            with pytest.raises(ValueError, match="in use by another run"):
                restorers.train(tiny, tmp_path / "out", redo=redo)


def test_a_stage_that_cannot_fit_is_reported_before_the_first_step(tiny, tmp_path):
    stages = [{"start": 3, "patch_size": 32, "batch_size": 1}]
    with pytest.raises(ValueError, match=r"from step 3 on, patch_size 32 fits none .* is 24"):
        restorers.train(tiny, tmp_path / "out", stages=stages)
    assert not (tmp_path / "out").exists()


def test_small_images_are_skipped_and_grey_ones_used(tiny, tmp_path, photo, write_image, capsys):
    write_image(tmp_path / "odd/dot.png", photo(10, 1, 1))
    write_image(tmp_path / "odd/thin.png", photo(11, 15, 60))
    write_image(tmp_path / "odd/grey.png", photo(12)[..., :1])
    assert restorers.train(tiny, tmp_path / "out", data=tmp_path / "odd").scores.psnr > 20
    assert "Skipping 2 of 3 training images with a side under 16" in capsys.readouterr().err


def test_validation_and_eval_give_the_same_score(tiny, tmp_path):
    trained = restorers.train(tiny, tmp_path / "out", val_data=tiny["test_data"], val_every=1)
    log = log_of(trained.folder)
    final = restorers.evaluate(tmp_path / "out", tiny["test_data"])
    assert (log[-1]["val_psnr"], log[-1]["val_ssim"]) == (final.psnr, final.ssim)
    assert final == trained.scores
    best = restorers.evaluate(trained.folder / "best.safetensors", tiny["test_data"])
    assert best.psnr == max(line["val_psnr"] for line in log)


@pytest.mark.parametrize("key", ["test_data", "val_data"])
def test_held_out_images_may_not_be_trained_on(tiny, tmp_path, key):
    with pytest.raises(ValueError, match="is in the training data too"):
        restorers.train(tiny, tmp_path / "out", **{key: tmp_path / "train" / "1.png"})


def test_nan_stops_the_run_and_spares_its_checkpoint(tiny, tmp_path, before_step):
    before_step(3, lambda step: step.net.first.weight.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=r"NaN .* the checkpoint of step 2 is intact"):
        restorers.train(tiny, tmp_path / "out", checkpoint_every=2, steps=6)
    assert all(weight.isfinite().all() for weight in restorers.load(tmp_path / "out").parameters())


@pytest.mark.parametrize(("file", "room"), [("log.jsonl", 0), ("checkpoint.safetensors", 10_000)])
def test_a_full_disk_stops_the_run_and_spares_its_checkpoint(
    tiny, tmp_path, before_step, file, room
):
    def full(descriptor):
        if os.fstat(descriptor).st_size > room:
            raise OSError(errno.ENOSPC, "No space left on device")

    config = tiny | {"checkpoint_every": 2, "steps": 6}
    with pytest.MonkeyPatch.context() as patch:
        before_step(3, lambda _: patch.setattr(os, "fsync", full))
        with pytest.raises(OSError, match=f"No space left .*{file}"):
            restorers.train(config, tmp_path / "out", device="cpu")
    folder = tmp_path / "out/teaformer-light/seed-0"
    assert saved_step(folder) == 2
    assert not list(folder.glob("*.partial"))
    runs = [restorers.train(config, tmp_path / out, device="cpu") for out in ("out", "whole")]
    assert same_weights(runs[0].net, runs[1].net)
