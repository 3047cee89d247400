"""Files in the official layouts, written from spandrel's copies of the original models."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import attnzoo
import restorers
from attnzoo.testing import perturb
from restorers.devices import true_float32

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")

SWINIR = {
    "classical x2": {"upscale": 2, "upsampler": "pixelshuffle"},
    "classical x3": {"upscale": 3, "upsampler": "pixelshuffle"},
    "classical x8": {"upscale": 8, "upsampler": "pixelshuffle"},
    "lightweight x3": {"upscale": 3, "upsampler": "pixelshuffledirect"},
    "real-world M x2": {"upscale": 2, "upsampler": "nearest+conv"},
    "real-world M x4": {"upscale": 4, "upsampler": "nearest+conv"},
    "real-world L x4": {"upscale": 4, "upsampler": "nearest+conv", "resi_connection": "3conv"},
    "grey denoising": {"in_chans": 1},
    "colour denoising": {},
    "grey JPEG": {"in_chans": 1, "window_size": 7, "img_range": 255.0, "img_size": 126},
    "colour JPEG": {"window_size": 7, "img_range": 255.0, "img_size": 126},
    "x2 with the class's window": {
        "upscale": 2,
        "upsampler": "pixelshuffle",
        "window_size": 7,
        "img_size": 63,
    },
    "odd sizes": {"depths": [1, 3], "num_heads": [3, 2], "mlp_ratio": 1.3, "window_size": 4},
}
RESTORMER = {
    "deblurring": {},
    "colour denoising": {"LayerNorm_type": "BiasFree"},
    "grey denoising": {"LayerNorm_type": "BiasFree", "inp_channels": 1, "out_channels": 1},
    "dual pixel": {"inp_channels": 6, "dual_pixel_task": True},
    "odd sizes": {"heads": [2, 1, 2, 4], "ffn_expansion_factor": 1.7},
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def swinir(**options):
    spandrel = pytest.importorskip("spandrel.architectures.SwinIR")
    sizes = {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 2], "mlp_ratio": 2}
    return perturb(spandrel.SwinIR(**sizes | {"window_size": 8} | options)).eval()


def restormer(**options):
    spandrel = pytest.importorskip("spandrel_extra_arches.architectures.Restormer")
    sizes = {"dim": 8, "num_blocks": [1, 2, 1, 2], "num_refinement_blocks": 1}
    return perturb(spandrel.Restormer(**sizes | options), 0.3).eval()


@pytest.fixture
def saved(tmp_path):
    def save(content, **options):
        torch.save(content, tmp_path / "weights.pth", **options)
        return tmp_path / "weights.pth"

    return save


@torch.no_grad()
def assert_same_image(ours, theirs, size=(16, 24), device="cpu"):
    image, device = torch.rand(1, ours.in_channels, *size), torch.device(device)
    with true_float32(device):
        found = ours.to(device)(image.to(device)).cpu()
    torch.testing.assert_close(found, theirs(image), atol=1e-5, rtol=0)
    assert found.shape[1] == ours.out_channels


@pytest.mark.parametrize(
    ("make", "options", "size"),
    [pytest.param(swinir, x, (19, 22), id=f"SwinIR {name}") for name, x in SWINIR.items()]
    + [pytest.param(restormer, x, (24, 40), id=f"Restormer {k}") for k, x in RESTORMER.items()],
)
def test_each_variant_gives_the_original_image(make, options, size, saved, tmp_path, device):
    theirs = make(**options)
    ours = restorers.load(saved({"params": theirs.state_dict()}))
    assert_same_image(ours, theirs, size, device)
    restorers.save(ours, tmp_path / "ours.safetensors")
    assert_same_image(restorers.load(tmp_path / "ours.safetensors"), theirs, size)


def test_the_whole_restormer_is_the_preset(saved):
    theirs = restormer(dim=48, num_blocks=[4, 6, 6, 8], num_refinement_blocks=4)
    ours = restorers.load(saved({"params": theirs.state_dict()}))
    assert ours.config["mlp_ratio"] == 2.66
    assert sum(weight.numel() for weight in ours.parameters()) == 26_126_644
    assert_same_image(ours, theirs, (24, 32))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (swinir, SWINIR["real-world L x4"]),
        (swinir, SWINIR["colour JPEG"]),
        (restormer, RESTORMER["colour denoising"]),
        (restormer, RESTORMER["dual pixel"]),
    ],
)
def test_the_variants_train_in_mixed_precision_and_are_counted(make, options, saved, device):
    net = restorers.load(saved(make(**options).state_dict()))
    image = torch.rand(1, net.in_channels, 9, 12)
    assert net.macs(9, 12) == attnzoo.macs(net, image)
    wanted = net(image)
    with torch.autocast(device.type, torch.bfloat16):
        found = net.to(device)(image.to(device))
    assert found.dtype == torch.float32
    assert attnzoo.symmetry.relative_error(found.cpu(), wanted) < 0.05
    found.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state, stale: state,
        lambda state, stale: {"params": stale, "params_ema": state},
        lambda state, stale: {"params": state, "params_ema": None},
        lambda state, stale: {"params": prefixed("module.", state), "iter": 5},
        lambda state, stale: {"state_dict": prefixed("module._orig_mod.", state), "optimizer": {}},
        lambda state, stale: prefixed("params.", stale) | prefixed("params_ema.", state),
        lambda state, stale: {"model_state_dict": state, "optimizer_state_dict": {"state": {}}},
        lambda state, stale: {"model": stale, "ema": {"state_dict": state}},
        lambda state, stale: {"any name": state, "args": {"lr": 1}, "loss": torch.ones(())},
        lambda state, stale: prefixed("module.", state) | {"n_averaged": torch.tensor(3)},
        lambda state, stale: prefixed("ema_model.", state) | prefixed("online_model.", stale),
        lambda state, stale: state | {"total_ops": torch.ones(1), "norm.total_ops": torch.ones(1)},
        lambda state, stale: {k: v for k, v in state.items() if not k.endswith(("mask", "index"))},
    ],
)
def test_weights_are_found_in_any_wrapping_and_the_averaged_ones_first(wrap, saved):
    theirs = swinir()
    assert_same_image(
        restorers.load(saved(wrap(theirs.state_dict(), swinir().state_dict()))), theirs
    )


def test_masks_for_another_size_and_every_file_format_load(saved, tmp_path):
    theirs = swinir(img_size=48)
    state = theirs.state_dict()
    assert len(state["layers.0.residual_group.blocks.1.attn_mask"]) == 36
    assert_same_image(restorers.load(saved(state, _use_new_zipfile_serialization=False)), theirs)
    assert_same_image(restorers.load(saved(state).rename(tmp_path / "a.safetensors")), theirs)
    safetensors.torch.save_file(state, tmp_path / "b.pth")
    assert_same_image(restorers.load(tmp_path / "b.pth"), theirs)
    assert_same_image(restorers.load(saved(theirs.half().state_dict())), theirs.float())


def test_the_caller_overrides_what_the_weights_do_not_say(saved):
    theirs = swinir(window_size=7, img_size=63)
    theirs.mean = torch.full((1, 3, 1, 1), 0.5)
    path = saved(theirs.state_dict())
    assert restorers.load(path).img_range == 255
    assert_same_image(restorers.load(path, img_range=1, mean=[0.5] * 3), theirs)
    with pytest.raises(ValueError, match="did you mean 'img_range'"):
        restorers.load(path, image_range=1)
    with pytest.raises(ValueError, match="don't fit swinir with the options given"):
        restorers.load(path, scale=2)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_is_cut_short_is_refused(zipped, saved):
    path = saved(swinir().state_dict(), _use_new_zipfile_serialization=zipped)
    whole = path.read_bytes()
    cuts = [whole[:end] for end in (0, 3, 100, 5000, len(whole) // 2, -30)]
    for content in (*cuts, b"<!DOCTYPE html><title>Not found</title>"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short, or is not a file of weights"):
            restorers.load(path)


def test_another_model_is_refused_and_never_loaded_in_part(saved):
    state = swinir().state_dict()
    for content, message in [
        (torch.ones(3), "holds a Tensor"),
        (torch.nn.Linear(2, 2).state_dict(), "spandrel doesn't know its architecture"),
        (swinir(ape=True).state_dict(), "absolute_pos_embed"),
        (state | {"layers.0.gate.weight": torch.ones(3)}, "Unexpected key.*layers.0.gate"),
        ({k: v for k, v in state.items() if k != "conv_first.weight"}, "lacks 'conv_first.weight'"),
        ({k: v for k, v in state.items() if k != "norm.bias"}, "Missing key"),
    ]:
        with pytest.raises(ValueError, match=message):
            restorers.load(saved(content))


def test_a_denoiser_gets_no_super_resolution_score(cli, saved, tiny):
    result = cli("eval", saved(swinir().state_dict()), "--data", tiny["test_data"])
    assert result.status == 1 and not result.out
    assert "scale is 1" in result.err


def test_weights_that_do_not_fit_point_to_swap(saved):
    state = swinir().state_dict()
    with pytest.raises(ValueError, match=r"load it as it is, then call attnzoo.swap"):
        restorers.load(saved(state), attention="tea")


@pytest.mark.parametrize("stated", [{"img_range": 255.0}, {"img_range": 2, "mean": [0.5] * 3}])
def test_settings_that_the_file_states_are_used(stated, saved, tmp_path):
    theirs = swinir(upscale=2, upsampler="pixelshuffle", img_range=stated["img_range"])
    if "mean" in stated:
        theirs.mean = torch.full((1, 3, 1, 1), 0.5)
    state, file = theirs.state_dict(), tmp_path / "stated.safetensors"
    stated = {"embed_dim": 24, "upsampler": "pixelshuffle", "qk_scale": None, **stated}
    flat = {key: json.dumps(value) for key, value in stated.items()}
    for metadata in ({"metadata": json.dumps(stated)}, flat):
        safetensors.torch.save_file(state, file, metadata)
        assert_same_image(restorers.load(file), theirs)
    assert_same_image(restorers.load(saved({"metadata": stated, "params": state})), theirs)
    assert restorers.load(file, img_range=3).img_range == 3


def test_a_variant_that_no_preset_has_opens_in_its_own_code(saved):
    theirs = restormer(bias=True)
    assert_same_image(restorers.load(saved(theirs.state_dict())), theirs)
    theirs = swinir(qk_scale=0.7)
    content = {"params": theirs.state_dict(), "metadata": {"qk_scale": 0.7}}
    assert_same_image(restorers.load(saved(content)), theirs)


@pytest.mark.parametrize("first", ["conv_first.", "conv_first.1."])
def test_a_swinir_with_a_pixel_unshuffle_before_it(first, saved):
    theirs = swinir(start_unshuffle=2, upscale=4, upsampler="nearest+conv")
    state = {k.replace("conv_first.", first): x for k, x in theirs.state_dict().items()}
    ours = restorers.load(saved(state))
    assert (ours.scale, ours.in_channels) == (2, 3)
    assert_same_image(ours, theirs, (16, 32))
    assert ours(torch.rand(1, 3, 19, 23)).shape == (1, 3, 38, 46)


def test_swinir_and_restormer_open_without_spandrel(tmp_path):
    for make in (swinir, restormer):
        torch.save(make().state_dict(), tmp_path / f"{make.__name__}.pth")
    code = (
        "import sys, restorers\n"
        "for file in ('swinir.pth', 'restormer.pth'): restorers.load(file)\n"
        "print([name for name in ('spandrel', 'torch._dynamo') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"[]", done.stderr.decode()
