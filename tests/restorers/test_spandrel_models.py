"""Other authors' models, from their files to ours and back. spandrel is the oracle."""

import copy
import json
from importlib import import_module

import pytest
import spandrel
import torch
from torch import nn
from torch.nn.utils import prune

import attnzoo
import restorers
from attnzoo.testing import perturb
from restorers.data.images import read_image
from restorers.models import spandrel_model
from restorers.models.checkpoint import check_format, read_header
from restorers.models.opening import open_model
from restorers.training.recomputing import recompute_layers

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")

WINDOWS = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4, "upscale": 2}
SIZES = {
    "HAT": WINDOWS | {"squeeze_factor": 4},
    "SwinIR": WINDOWS | {"upsampler": "pixelshuffle", "mlp_ratio": 2},
    "Swin2SR": WINDOWS | {"upsampler": "pixelshuffle", "window_size": 7, "img_size": 14},
    "DAT": {"embed_dim": 32, "depth": [3], "num_heads": [2], "upsampler": "pixelshuffledirect"},
    "Compact": {"num_feat": 8, "num_conv": 2, "upscale": 2},
    "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8, "upscale": 2},
    "ESRGAN": {"num_filters": 8, "num_blocks": 1, "scale": 2},
    "DnCNN": {"in_nc": 2, "nc": 8, "nb": 10, "act_mode": "R", "mode": "FDnCNN"},
    "SAFMN": {"dim": 8, "n_blocks": 1},
}


def original(name, **options):
    torch.manual_seed(0)
    network = getattr(import_module(f"spandrel.architectures.{name}"), name)
    return perturb(network(**SIZES[name] | options), 0.3).eval()


@pytest.fixture(autouse=True)
def _no_compiling():
    """The hosts' own tests run the kernels."""
    with attnzoo.use_backend("portable"):
        yield


@pytest.fixture
def file_of(tmp_path):
    def save(net, **beside):
        net = original(net) if isinstance(net, str) else net
        torch.save({"params_ema": net.state_dict(), **beside}, tmp_path / "theirs.pth")
        return tmp_path / "theirs.pth"

    return save


def in_spandrel(file):
    return spandrel.ModelLoader().load_from_file(file).eval()


@torch.no_grad()
def assert_same_image(ours, theirs, size=(19, 22)):
    image = torch.rand(2, ours.in_channels, *size)
    found = ours(image).clamp(0, 1)
    wanted = torch.cat([theirs(one.clone()) for one in image.split(1)]).clamp(0, 1)
    assert 0 < wanted.mean() < 1
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["HAT", "DAT", "Compact", "SPAN", "ESRGAN", "DnCNN", "SAFMN"])
def test_a_model_gives_spandrels_image_from_its_file_from_ours_and_exported(
    name, file_of, tmp_path
):
    file = file_of(name)
    random_state = torch.get_rng_state()
    opened = open_model(file)
    assert torch.equal(torch.get_rng_state(), random_state)
    theirs = in_spandrel(file)
    sizes = theirs.size_requirements
    assert (opened.scale, opened.in_channels) == (theirs.scale, theirs.input_channels)
    assert (opened.multiple, opened.minimum) == (sizes.multiple_of, max(sizes.minimum, 1))
    assert (torch.float16 in opened.half_precision) == theirs.supports_half
    assert_same_image(opened.net, theirs)
    assert_same_image(opened.net, theirs, (3, 5))
    restorers.save(opened.net, tmp_path / "ours.safetensors")
    assert_same_image(restorers.load(tmp_path / "ours.safetensors"), theirs)
    written = restorers.export(tmp_path / "ours.safetensors", tmp_path / "back.pth")
    assert (written.architecture, written.settings) == (name, {})
    assert_same_image(opened.net, in_spandrel(tmp_path / "back.pth"))


def test_every_command_takes_the_file_with_options_after_its_name(cli, file_of, tiny, tmp_path):
    theirs = original("SPAN", img_range=2.0, rgb_mean=(0.5,) * 3)
    model = f"{file_of(theirs)}:img_range=2,mean=0.5"
    assert cli("restore", tmp_path / "test/3.png", "-o", "big.png", "--model", model).status == 0
    image = torch.tensor(read_image(tmp_path / "test/3.png").copy()).permute(2, 0, 1)[None] / 255
    wanted = theirs(image).clamp(0, 1)[0].permute(1, 2, 0) * 255
    assert (torch.tensor(read_image(tmp_path / "big.png").copy()) - wanted).abs().max() < 0.51
    scores = json.loads(cli("eval", model, "--data", tiny["test_data"], "--json").out)
    psnr = restorers.evaluate(theirs, tiny["test_data"], scale=2).psnr
    assert scores["psnr"] == pytest.approx(psnr, abs=1e-3)
    (cost,) = json.loads(cli("profile", model, "--size", 8, "--json").out)
    assert cost["macs"] == attnzoo.macs(theirs, torch.ones(1, 3, 8, 8))
    found = cli("diagnose", model, "--size", 24, "--patches", 8, "--patch-size", 8, "--json")
    assert all(json.loads(found.out)[key] > 0 for key in ("ntk", "srga", "flip_error"))
    assert "the layer 'model.upsampler'" in found.out
    tuned = restorers.train(tiny | {"model": {}, "steps": 1}, "runs", init=model).net
    assert (tuned.model.img_range, tuned.settings["mean"]) == (2, [0.5])


def test_settings_come_from_the_caller_then_the_file_then_the_published_models(file_of):
    theirs = original("HAT", conv_scale=0.5, img_range=3.0)
    file = file_of(theirs, metadata={"conv_scale": 0.5, "img_range": 2.0, "upsampler": "unknown"})
    assert_same_image(restorers.load(file, img_range=3, scale=2), theirs)
    for options, message in [
        ({"image_range": 1}, "did you mean 'img_range'"),
        ({"scale": 4}, "the scale of this HAT is 2"),
        ({"embed_dim": 24}, "size mismatch"),
        ({"mean": [0, 1]}, "one for each channel"),
        ({"attention": "tea"}, "call attnzoo.swap"),
    ]:
        with pytest.raises(ValueError, match=message):
            restorers.load(file, **options)
    with pytest.raises(ValueError, match="mean is given twice"):
        restorers.load(f"{file}:mean=0,mean=1")
    theirs = original("SPAN", rgb_mean=(0.5, 0.4, 0.3))
    assert_same_image(restorers.load(file_of(theirs, metadata=theirs.hyperparameters)), theirs)
    theirs = original("Swin2SR")  # spandrel would take its window of 7 for a JPEG model's
    assert_same_image(restorers.load(file_of(theirs)), theirs)


@torch.no_grad()
def test_an_output_far_from_its_input_is_pointed_out(file_of, capsys):
    net = original("SwinIR", upsampler="", upscale=1, img_range=255.0)
    net.conv_last.weight.zero_()
    net.conv_last.bias.fill_(0.5)
    restorers.load(file_of(net), img_range=255)
    assert capsys.readouterr().err == ""
    restorers.load(file_of(net))
    said = capsys.readouterr().err
    assert "far from its input, by 0.50" in said and "theirs.pth:img_range=" in said


def test_an_opened_model_runs_on_our_operators_from_either_file(file_of, tmp_path):
    theirs = file_of("HAT")
    restorers.save(restorers.load(theirs), tmp_path / "ours.safetensors")
    for file in (theirs, tmp_path / "ours.safetensors"):
        net = restorers.load(file)
        with attnzoo.record_backends() as backends:
            net(torch.rand(1, 3, 16, 16))
        assert backends


def test_a_fixed_size_is_for_onnx(cli, file_of, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    file = file_of("Compact")
    assert "only for .onnx" in cli("export", file, "-o", "m.pth", "--size", 8).err
    assert cli("export", file, "-o", "m.onnx", "--size", "8x12").status == 0
    assert runtime.InferenceSession(tmp_path / "m.onnx").get_inputs()[0].shape == [1, 3, 8, 12]


def test_a_model_without_bfloat16_stays_in_float32(file_of):
    net, image = restorers.load(file_of("Compact")), torch.rand(1, 3, 8, 8)
    wanted = net(image)
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(net(image), wanted)
        net.half_precision = frozenset()
        assert torch.equal(net(image), wanted)


def test_a_swapped_host_is_one_file_that_earlier_releases_refuse(file_of, tmp_path):
    net, file = restorers.load(file_of("HAT")), tmp_path / "ours.safetensors"
    attnzoo.swap(net, "sliding", window_size=3, layers="*.blocks.1")
    attnzoo.swap(net, "tea", window_size=3, layers="*.overlap_attn")
    restorers.save(perturb(net, 0.3), file)
    loaded = restorers.load(file)
    assert [block["name"] for block in loaded.config["attention"]] == ["sliding", "tea"]
    assert_same_image(loaded, net)
    with pytest.raises(ValueError, match="has format 2"):
        check_format(read_header(file), 1, file)
    with pytest.raises(ValueError, match="its attention was swapped for sliding"):
        restorers.export(file, tmp_path / "back.pth")
    assert not (tmp_path / "back.pth").exists()


@pytest.mark.parametrize("blocks", [["window"], ["global", "window"]])
def test_a_host_swapped_to_its_own_kind_is_saved_too(blocks, file_of, tmp_path):
    net = restorers.load(file_of("HAT"))
    for block in blocks:
        attnzoo.swap(net, block, **{"window_size": 4} if block == "window" else {})
    restorers.save(net, tmp_path / "ours.safetensors")
    assert_same_image(restorers.load(tmp_path / "ours.safetensors"), net)


def test_a_hat_is_fine_tuned_with_tea_and_then_restores(cli, file_of, tiny, tmp_path):
    data = ("--data", tiny["data"], "--test-data", tiny["test_data"])
    sets = ("--set", "patch_size=8", "--set", "batch_size=2", "--steps", 2)
    result = cli("train", "--init", file_of("HAT"), "--attention", "tea", *data, *sets, "-o", "out")
    assert result.status == 0 and "Swapped 3 of 3" in result.err, result.err
    assert cli("restore", "test/3.png", "-o", "big.png", "--model", "out/hat").status == 0
    assert read_image(tmp_path / "big.png").shape == (96, 112, 3)
    assert {block["name"] for block in restorers.load("out").config["attention"]} == {"tea"}


def test_a_swapped_hosts_run_resumes_to_the_same_weights(file_of, tiny, tmp_path, monkeypatch):
    config = tiny | {"model": {"attention": "sliding"}, "init": file_of("DAT"), "steps": 2}
    config |= {"checkpoint_every": 1, "test_data": []}
    whole = restorers.train(config, tmp_path / "whole").net
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("restorers.training.store.Store.save_final", lambda *_: 1 / 0)
        restorers.train(config, tmp_path / "cut")
    assert (tmp_path / "cut/dat/seed-0/checkpoint.safetensors").exists()
    resumed = restorers.train(config, tmp_path / "cut").net
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_dat_says_that_it_cannot_train_on_one_image_at_a_time(file_of, tiny, tmp_path):
    config = tiny | {"model": {}, "batch_size": 2, "accumulate": 2}
    with pytest.raises(ValueError, match="batch_size must be at least twice accumulate"):
        restorers.train(config, tmp_path / "out", init=file_of("DAT"))


def test_an_ablation_compares_a_hosts_own_attention_with_another(
    file_of, tiny, tmp_path, brief_timing
):
    study = tiny | {"model": {}, "steps": 1, "rows": ["window", "sliding"], "seeds": [0]}
    study |= {"init": file_of("HAT"), "latency_size": 8, "diagnostics": False}
    restorers.ablate(study, tmp_path / "runs")
    assert "sliding" in (tmp_path / "runs/results.md").read_text("utf-8")
    assert restorers.export(tmp_path / "runs/window", tmp_path / "back.pth").architecture == "HAT"
    with pytest.raises(ValueError, match="found no attention"):
        restorers.ablate(study | {"init": file_of("Compact")}, tmp_path / "others")


@pytest.mark.parametrize(
    ("name", "options"),
    [("HAT", {"depths": [4, 4], "num_heads": [2, 2]}), ("ESRGAN", {"num_blocks": 3})],
)
def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradients(name, options, file_of):
    plain = restorers.load(file_of(original(name, **options))).train()
    recomputed, image = copy.deepcopy(plain), torch.rand(2, 3, 16, 16)
    recompute_layers(recomputed)
    kept, gradients = [], []

    def keep(x):
        kept[-1] += x.numel()
        return x

    for net in (plain, recomputed):
        kept.append(0)
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            loss = net(image).square().mean()
        gradients.append(torch.autograd.grad(loss, list(net.parameters())))
    assert kept[1] < kept[0] / 2
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("name", "file"), [("SwinIR", "back.pth"), ("DAT", "back.safetensors")])
def test_a_fine_tuned_model_goes_back(name, file, cli, file_of, tiny, tmp_path):
    theirs = original(name)
    tuned = restorers.train(tiny | {"model": {}, "steps": 2}, "out", init=file_of(theirs)).net
    result = cli("export", "out", "-o", file)
    assert result.status == 0 and name in result.out and result.err == ""
    again = in_spandrel(tmp_path / file)
    assert_same_image(tuned, again)
    assert not torch.equal(again.model.conv_first.weight, theirs.conv_first.weight)
    theirs.load_state_dict(again.model.state_dict())
    assert "pass --overwrite" in cli("export", "out", "-o", file).err


def test_real_esrgan_goes_back_under_basicsrs_names(file_of, tmp_path):
    state = original("ESRGAN", scale=4).state_dict()
    names = {"model.0": "conv_first", "model.1.sub.1": "conv_body", "model.3": "conv_up1"}
    names |= {"model.6": "conv_up2", "model.8": "conv_hr", "model.10": "conv_last"}
    names |= {
        f"model.1.sub.0.RDB{i}.conv{j}.0": f"body.0.rdb{i}.conv{j}"
        for i in (1, 2, 3)
        for j in range(1, 6)
    }
    theirs = {
        f"{new}.{part}": state[f"{old}.{part}"]
        for old, new in names.items()
        for part in ("weight", "bias")
    }
    torch.save({"params_ema": theirs}, tmp_path / "real.pth")
    restorers.save(restorers.load(tmp_path / "real.pth"), tmp_path / "ours.safetensors")
    restorers.export(tmp_path / "ours.safetensors", tmp_path / "back.pth")
    torch.testing.assert_close(torch.load(tmp_path / "back.pth")["params"], theirs, atol=0, rtol=0)


def preset(name="swinir-light", **options):
    torch.manual_seed(0)
    sizes = {"dim": 8, "depths": [2, 1], "num_heads": 2, "scale": 2}
    if name == "restormer":
        sizes = {"dim": 8, "depths": [1] * 4, "refinement_depth": 1, "mlp_ratio": 2}
    return perturb(restorers.build(name, **sizes | options), 0.3).eval()


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 3},
        {"scale": 4, "upsampler": "classical"},
        {"scale": 4, "upsampler": "nearest", "bottleneck": True},
        {"scale": 1, "image_skip": True, "in_channels": 1},
    ],
)
def test_our_swinir_opens_in_spandrel(options, tmp_path):
    net = preset(**options)
    restorers.export(net, tmp_path / "back.pth")
    assert_same_image(net, in_spandrel(tmp_path / "back.pth"))


@pytest.mark.parametrize(
    "options", [{}, {"norm_bias": False, "dual_pixel": True, "in_channels": 6}]
)
def test_our_restormer_is_written_the_same_without_the_extra_package(
    options, tmp_path, monkeypatch
):
    extra = pytest.importorskip("spandrel_extra_arches")
    net = preset("restormer", **options)
    restorers.export(net, tmp_path / "a.safetensors")
    loader = spandrel.ModelLoader(registry=extra.EXTRA_REGISTRY)
    assert_same_image(net, loader.load_from_file(tmp_path / "a.safetensors"))
    monkeypatch.setattr(spandrel_model, "_registry", lambda: spandrel.MAIN_REGISTRY)
    restorers.export(net, tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["back.pth", "back.safetensors"])
def test_settings_that_spandrel_cannot_know_are_stated_and_pointed_out(name, tmp_path, capsys):
    net = preset(img_range=2, mean=[0.5] * 3)
    assert restorers.export(net, tmp_path / name).settings == {"img_range": 2, "mean": [0.5] * 3}
    assert "will give another image" in capsys.readouterr().err
    assert_same_image(restorers.load(tmp_path / name), net)


def test_a_pruned_model_in_training_goes_back_and_is_left_as_it_was(file_of, tmp_path):
    net = restorers.load(file_of("HAT")).train()
    prune.l1_unstructured(net.model.layers[0].residual_group.blocks[1].mlp.fc1, "weight", 0.5)
    restorers.export(net, tmp_path / "back.pth")
    assert net.training
    assert_same_image(net.eval(), in_spandrel(tmp_path / "back.pth"))


def test_a_setting_of_training_alone_is_not_pointed_out(file_of, tmp_path):
    net = restorers.load(file_of("HAT"), drop_path_rate=0)
    assert restorers.export(net, tmp_path / "back.pth").settings == {}


def test_a_model_that_is_no_longer_that_architecture_says_why(tmp_path):
    hooked = preset()
    hooked.last_norm.register_forward_hook(lambda _, __, y: 2 * y)
    window = {"name": "window", "window_size": 8}
    for net, reason in [
        (preset(attention="tea"), "its attention is tea, not window"),
        (preset("restormer", attention="window"), "its attention is window, not channel"),
        (preset(attention=[window, window, window | {"window_size": 4}]), "not all the same"),
        (preset(attention=window | {"rel_pos_bias": False}), "no bias table"),
        (preset(attention=window | {"shift": 0}), "its image differs by"),
        (preset(feed_forward="gated"), "its feed_forward is gated"),
        (preset(image_skip=True), "enlarges with image_skip"),
        (preset("restormer", depths=[1, 1], num_heads=[1, 1]), "2 levels, not 4"),
        (hooked, "its image differs by"),
        (preset("equivariant"), "has no original layout"),
        (nn.Conv2d(3, 3, 1), "has no original layout"),
    ]:
        with pytest.raises(ValueError, match=reason):
            restorers.export(net, tmp_path / "back.pth")
    assert list(tmp_path.iterdir()) == []
