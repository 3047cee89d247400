"""The presets against their published figures and their original code."""

import pytest
import torch

import attnzoo
import restorers
from attnzoo.testing import perturb
from restorers.devices import true_float32
from restorers.models import PRESETS
from restorers.models.official import from_restormer, from_swinir

SMALL_SWINIR = {"dim": 24, "depths": [2, 2], "num_heads": 2}
SMALL_UNET = {"dim": 8, "depths": [1, 1, 1, 2], "refinement_depth": 1}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def small(preset, **options):
    sizes = SMALL_UNET if "refinement_depth" in PRESETS[preset].options else SMALL_SWINIR
    return restorers.build(preset, **sizes | options)


@pytest.mark.parametrize(
    ("preset", "scale", "count"),
    [
        ("swinir", 4, 11_900_199),
        ("swinir-light", 2, 910_152),
        ("swinir-large", 4, 21_416_295),
        ("teaformer", 4, 21_977_895),
        ("teaformer-light", 4, 829_692),
        ("restormer", 1, 26_126_644),
        ("teaformer-unet", 1, 15_241_984),
        ("equivariant", 4, 137_657),
    ],
)
def test_parameter_counts(preset, scale, count):
    assert sum(p.numel() for p in restorers.build(preset, scale=scale).parameters()) == count


def test_the_macs_of_swinir():
    assert round(restorers.build("swinir", scale=4).macs(192, 192) / 1e12, 4) == 0.4820


@pytest.mark.parametrize("preset", PRESETS)
def test_counted_macs_are_those_of_a_real_call(preset):
    net = small(preset)
    assert net.macs(21, 18) == attnzoo.macs(net, torch.rand(1, 3, 21, 18))


def _original_swinir(scale, upsampler, dim, depths, num_heads):
    spandrel = pytest.importorskip("spandrel.architectures.SwinIR")
    sizes = {"embed_dim": dim, "depths": depths, "num_heads": [num_heads] * len(depths)}
    net = spandrel.SwinIR(upscale=scale, window_size=8, mlp_ratio=2, upsampler=upsampler, **sizes)
    return net.eval()


@torch.no_grad()
def _assert_same_images(ours, theirs, sizes, device):
    for size in sizes:
        image = torch.rand(1, 3, *size)
        with true_float32(device):
            found = ours.to(device)(image.to(device)).cpu()
        torch.testing.assert_close(found, theirs(image), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize(
    ("preset", "upsampler"), [("swinir", "pixelshuffle"), ("swinir-light", "pixelshuffledirect")]
)
def test_swinir_gives_the_original_image(preset, upsampler, scale, device):
    theirs = perturb(_original_swinir(scale, upsampler, **SMALL_SWINIR))
    ours = small(preset, scale=scale)
    ours.load_state_dict(from_swinir(theirs.state_dict()))
    _assert_same_images(ours, theirs, [(16, 24), (8, 8), (19, 13), (37, 53)], device)


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_so_does_the_whole_preset(device):
    theirs = perturb(_original_swinir(4, "pixelshuffle", 180, [6] * 6, 6), 0.3)
    ours = restorers.build("swinir", scale=4)
    ours.load_state_dict(from_swinir(theirs.state_dict()))
    _assert_same_images(ours, theirs, [(21, 30)], device)


def test_restormer_gives_the_original_image(device):
    spandrel = pytest.importorskip("spandrel_extra_arches.architectures.Restormer")
    theirs = spandrel.Restormer(dim=8, num_blocks=SMALL_UNET["depths"], num_refinement_blocks=1)
    ours = small("restormer")
    ours.load_state_dict(from_restormer(perturb(theirs, 0.3).state_dict()))
    _assert_same_images(ours, theirs, [(24, 40)], device)


@pytest.mark.parametrize("preset", ["restormer", "teaformer-unet"])
@pytest.mark.parametrize("attention", attnzoo.names())
def test_a_u_shaped_restorer_trains_with_every_block(preset, attention, device):
    net = perturb(small(preset, attention=attention), 0.3).to(device)
    image = torch.rand(1, 3, 19, 13, device=device)
    restored = net(image)
    assert restored.shape == image.shape
    restored.square().sum().backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in net.parameters())


def test_a_block_for_each_level(tmp_path):
    by_level = [{"name": "window", "window_size": 16}, "sliding", "channel", "global"]
    net = perturb(small("restormer", attention=by_level), 0.3)
    assert [(block["name"], block["num_heads"]) for block in net.config["attention"]] == [
        *[("window", 1), ("sliding", 2), ("channel", 4), ("global", 8), ("global", 8)],
        *[("channel", 4), ("sliding", 2), ("window", 1), ("window", 1)],
    ]
    assert net.multiple == 16
    assert small("restormer", attention=by_level[::-1]).multiple == 128
    restorers.save(net, tmp_path / "m.safetensors")
    image = torch.rand(1, 3, 19, 13)
    torch.testing.assert_close(restorers.load(tmp_path / "m.safetensors")(image), net(image))


@pytest.mark.parametrize("preset", PRESETS)
@torch.no_grad()
def test_any_size(preset, device):
    net = small(preset).to(device)
    assert net.scale == (1 if "refinement_depth" in PRESETS[preset].options else 4)
    for height, width in [(37, 53), (3, 5), (1, 1)]:
        restored = net(torch.rand(1, 3, height, width, device=device))
        assert restored.shape == (1, 3, net.scale * height, net.scale * width)
        assert restored.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("cast", ["autocast", "weights"])
@pytest.mark.parametrize("attention", attnzoo.names())
@torch.no_grad()
def test_half_precision_with_large_activations(attention, cast, dtype, device):
    """Products of q and k pass 65,504, which is where float16 ends."""
    net = small("swinir-light", attention=attention, depths=[2]).to(device)
    for layer in net.layers():
        if hasattr(layer.attn, "qkv"):
            layer.attn.qkv.weight[: 2 * net.dim].normal_(std=60)
    image = torch.rand(1, 3, 16, 24, device=device)
    wanted = net(image)
    if cast == "autocast":
        with torch.autocast(device.type, dtype):
            found = net(image)
        assert found.dtype == torch.float32
    else:
        found = net.to(dtype)(image.to(dtype))
    assert attnzoo.symmetry.relative_error(found, wanted) < 0.05


@pytest.mark.parametrize("preset", ["swinir-light", "restormer"])
def test_shared_layers_start_alike_whatever_the_block(preset):
    def state(attention, seed=0):
        torch.manual_seed(seed)
        return small(preset, attention=attention).state_dict()

    first = state("window")
    backbone = [name for name in first if ".attn." not in name]
    for attention in attnzoo.names():
        other = state(attention)
        # Restormer's block has projections of its own kind, without biases.
        shared = [x for x in first if ".attn.proj" in x or (".attn.qkv" in x and x in other)]
        for name in backbone + shared * (attention != "channel"):
            assert torch.equal(other[name], first[name]), (attention, name)
    assert not torch.equal(state("window", seed=1)["first.weight"], first["first.weight"])


@pytest.mark.parametrize("attention", attnzoo.names())
def test_the_fused_layers_give_the_definition(attention, device):
    net = perturb(small("swinir-light", attention=attention, depths=[2])).to(device)
    image = torch.rand(2, 3, 11, 14, device=device)

    def results(image):
        restored = net(image)
        return restored, *torch.autograd.grad(restored.square().sum(), list(net.parameters()))

    with true_float32(device):
        found = results(image)
    net.double()
    with attnzoo.use_backend("reference"):
        wanted = results(image.double())
    assert max(map(attnzoo.symmetry.relative_error, found, wanted)) < 1e-4


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("swinr", {}, "did you mean 'swinir'"),
        ("swinir", {"depth": [2]}, "did you mean 'depths'"),
        ("swinir-light", {"attention": ["tea"] * 5}, "5 blocks, but there are 24 layers"),
        ("restormer", {"scale": 4}, "its scale is 1"),
        ("restormer", {"attention": ["tea"] * 3}, "3 blocks, but there are 44 layers on 4 levels"),
        ("restormer", {"dual_pixel": True}, "an even in_channels"),
        ("swinir-light", {"upsampler": "nearest", "scale": 3}, "a power of 2"),
        ("swinir-light", {"mean": [0.5]}, "each of 3 channels"),
        ("swinir-light", {"img_range": 0}, "a number above 0"),
    ],
)
def test_a_mistake_is_named(preset, options, message):
    with pytest.raises(ValueError, match=message):
        restorers.build(preset, **options)


@pytest.mark.parametrize(
    ("size", "mode"),
    [((5, 13), "reflect"), ((8, 9), "reflect"), ((4, 13), "replicate"), ((13, 1), "replicate")],
)
def test_an_image_is_reflected_unless_it_is_too_small(size, mode):
    net, image = perturb(small("swinir-light", scale=1)), torch.rand(1, 3, *size)
    padded = torch.nn.functional.pad(image, (0, -size[1] % 8, 0, -size[0] % 8), mode)
    assert torch.equal(net(image), net(padded)[:, :, : size[0], : size[1]])


def test_a_wrong_image_is_named():
    with pytest.raises(ValueError, match=r"floats in \[0, 1\] of shape \(B, 3, H, W\)"):
        small("swinir-light")(torch.zeros(1, 8, 8, 3))


@pytest.mark.parametrize("part", ["attn", "feed_forward"])
def test_a_hooked_wrapped_or_changed_depthwise_layer_is_called(part):
    net, image = perturb(restorers.build("restormer", **SMALL_UNET)), torch.rand(1, 3, 8, 8)
    owner, plain = getattr(net.layers()[0], part), net(image)
    with owner.depthwise.register_forward_hook(lambda module, inputs, output: 2 * output):
        assert not torch.allclose(net(image), plain, atol=1e-3)
    owner.depthwise.padding_mode = "circular"
    assert not torch.allclose(net(image), plain, atol=1e-3)
    owner.depthwise.padding_mode = "zeros"
    owner.depthwise = torch.nn.Sequential(owner.depthwise)
    torch.testing.assert_close(net(image), plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("swinir", {"image_skip": "flase"}, "image_skip must be true or false"),
        ("swinir", {"mlp_ratio": None}, "mlp_ratio must be a number"),
        ("swinir", {"attention": torch.nn.Identity}, "name of a registered block"),
        ("restormer", {"refinement_depth": -1}, "depths count layers"),
    ],
)
def test_an_option_of_the_wrong_kind_is_named(preset, options, message):
    with pytest.raises(ValueError, match=message):
        restorers.build(preset, **options)
