"""The diagnostics against worked examples and other people's code, on our models and others."""

import json
import math

import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
import scipy.stats
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import attnzoo
import restorers
from attnzoo.testing import perturb
from restorers.ablation.measuring import table_columns
from restorers.cli import main
from restorers.diagnostics import (
    GeneralisedGaussian,
    dependence,
    equivariance_errors,
    learned_offsets,
    ntk_condition,
    pictures,
    shift_errors,
    srga,
    srga_scores,
)
from restorers.diagnostics.generalisation import feature_layer
from restorers.diagnostics.probe import Probe
from restorers.diagnostics.subjects import open_subject

TINY = {"dim": 8, "depths": [1], "num_heads": 1, "scale": 2}
QUICK = {"size": 48, "patches": 32}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _cnn(channels=3):
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.Dropout(),
        nn.Tanh(),
        nn.Conv2d(4, channels, 3, padding=1),
    )


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, image):
        return self.function(image)


def _run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["diagnose", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_the_ntk_of_a_linear_map():
    inputs = torch.tensor([[1.0, 0.0], [0.0, 2.0]])
    assert ntk_condition(nn.Linear(2, 1, bias=False), inputs) == pytest.approx(4)
    assert ntk_condition(nn.Linear(2, 3), inputs) == pytest.approx(4)  # a bias is no weight
    assert ntk_condition(nn.Linear(2, 1), torch.ones(2, 2)) == math.inf


def test_the_ntk_is_that_of_torchs_jacobian():
    net, inputs = _cnn().double().eval(), torch.rand(5, 3, 6, 6, dtype=torch.float64)
    weights = {name: x for name, x in net.named_parameters() if name.endswith("weight")}
    jacobian = torch.func.jacrev(
        lambda weights: torch.func.functional_call(net, weights, inputs).sum((1, 2, 3))
    )(weights)
    rows = torch.cat([x.flatten(1) for x in jacobian.values()], 1).detach()
    assert ntk_condition(net, inputs) == pytest.approx(np.linalg.cond(rows @ rows.T))


def test_the_srga_of_equal_sets_and_of_two_gaussians():
    features = torch.randn(400, 300)
    assert srga(features, features.clone()) == 0
    one, two = (GeneralisedGaussian.with_deviation(sigma, 2) for sigma in (1, 2))
    assert one.srga(two) == pytest.approx(4.5026, abs=5e-5)
    one, two = (GeneralisedGaussian.fit(sigma * features) for sigma in (1, 2))
    assert one.srga(two) == pytest.approx(4.5026, abs=0.02)


def test_the_fit_and_the_divergence_are_scipys():
    first, second = scipy.stats.gennorm(1.5, scale=0.7), scipy.stats.gennorm(3, scale=2)
    fitted = GeneralisedGaussian.fit(torch.from_numpy(first.rvs(200_000, random_state=0)))
    assert fitted == pytest.approx((0.7, 1.5), rel=0.02)
    divergence, _ = scipy.integrate.quad(
        lambda x: first.pdf(x) * (first.logpdf(x) - second.logpdf(x)), -20, 20
    )
    found = GeneralisedGaussian(0.7, 1.5).srga(GeneralisedGaussian(2, 3))
    assert found == pytest.approx(math.log10(divergence + 1e-5) + 5)


def test_srga_fits_the_first_300_principal_components():
    sets = [torch.randn(320, 400).double() * torch.rand(400) ** power + 5 for power in (1, 3)]
    fits = []
    for features in sets:
        left, lengths, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
        fits.append(GeneralisedGaussian.fit((left * lengths)[:, :300]))
    assert srga(*sets) == pytest.approx(fits[0].srga(fits[1]))
    with pytest.raises(ValueError, match="features that differ"):
        srga(torch.ones(5, 4), torch.ones(5, 4))


def test_a_convolution_commutes_with_shifts_alone():
    errors = equivariance_errors(_cnn().double(), size=48)
    assert errors["shift"].of_change < 1e-12
    assert min(errors["turn"].of_output, errors["flip"].of_output) > 0.01


def test_an_image_skip_does_not_hide_an_error():
    def errors(gain):
        skipped = Function(lambda x: x + gain * x * torch.arange(x.shape[3]).sin())
        return equivariance_errors(skipped, size=48)["shift"]

    faint, strong = errors(0.001), errors(0.1)
    assert faint.of_output == pytest.approx(strong.of_output / 100, rel=0.05)
    assert faint.of_change == pytest.approx(strong.of_change, rel=0.01) and faint.of_change > 1


def test_plain_enlargement_has_no_error_though_it_changes_nothing():
    enlarge = Function(lambda x: F.interpolate(x, scale_factor=3, mode="bilinear"))
    assert max(x.of_change for x in equivariance_errors(enlarge, size=48).values()) < 1e-5


def test_the_heat_map_is_indexed_by_down_then_right():
    striped = Function(lambda x: x * (1 + torch.arange(x.shape[3]) % 2))
    exact = shift_errors(striped, 3, size=24) == 0
    assert exact.tolist() == [[True, False, True, False]] * 4


def test_swins_grid_shows_and_sliding_is_flat():
    window, sliding = (
        shift_errors(open_subject(name, dim=8, window_size=size).net, 4, size=24)
        for name, size in (("window", 4), ("sliding", 3))
    )
    assert np.argwhere(window < 1e-3).tolist() == [[0, 0], [0, 4], [4, 0], [4, 4]]
    assert sliding.max() < 1e-5


@pytest.mark.parametrize(
    ("name", "rows", "columns"), [("window", (8, 16), (16, 24)), ("sliding", (3, 18), (9, 24))]
)
def test_a_pixel_depends_on_its_window_alone(name, rows, columns):
    wanted = np.zeros((24, 24), bool)
    wanted[slice(*rows), slice(*columns)] = True
    found = dependence(open_subject(name).net, torch.rand(1, 3, 24, 24), (10, 21))
    assert np.array_equal(found > 0, wanted)


def test_the_offsets_are_those_at_which_the_block_reads():
    net, seen = perturb(restorers.build("swinir-light", attention="tea", **TINY), 3), []
    offsets = net.layers()[0].attn.offsets
    offsets.register_forward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
    (found,) = learned_offsets(net, torch.rand(1, 3, 9, 12)).values()
    places = np.stack(np.mgrid[:9, :12], -1)
    for before, after, moves in zip(*seen[-1], found, strict=True):
        points = np.moveaxis(places + moves, -1, 0)
        wanted = scipy.ndimage.map_coordinates(
            before[0, ..., 0, 0], points, order=1, mode="nearest"
        )
        np.testing.assert_allclose(after[0, ..., 0, 0], wanted, atol=1e-4)
    assert found.spread > 0.1


@pytest.mark.parametrize(("channels", "dtype"), [(3, torch.float32), (1, torch.bfloat16)])
def test_a_users_model_is_left_as_it_was(channels, dtype, tmp_path):
    net = _cnn(channels).to(dtype)
    net[2].eval()
    net[0].weight.requires_grad_(False)
    net[4].weight.grad = torch.ones_like(net[4].weight)
    state, random = {k: v.clone() for k, v in net.state_dict().items()}, torch.get_rng_state()
    with torch.inference_mode():
        result = restorers.diagnose(net, tmp_path, shifts=1, **QUICK)
    assert result.shift_error < 1e-5 < result.turn_error and result.ntk > 1 and result.srga > 0
    assert [path.name for path in result.pictures] == ["shifts.png", "dependence.png"]
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert [layer.training for layer in net] == [True, True, False, True, True]
    assert not net[0].weight.requires_grad and net[1].weight.grad is None
    assert net[4].weight.grad.eq(1).all() and not net[4]._forward_pre_hooks
    assert torch.equal(torch.get_rng_state(), random)


def test_the_original_swinir():
    swinir = pytest.importorskip("spandrel.architectures.SwinIR")
    sizes = {"embed_dim": 8, "depths": [2], "num_heads": [1], "window_size": 4, "upscale": 2}
    net = perturb(swinir.SwinIR(upsampler="pixelshuffledirect", **sizes))
    result = restorers.diagnose(net, **QUICK)
    assert result.shift_error > 1e-3 and result.ntk > 1 and result.srga > 0
    assert feature_layer(Probe(net)) == "upsample"


def test_srga_reads_the_last_convolution_or_a_named_layer():
    net = _cnn()
    assert srga_scores(net, patches=16) == srga_scores(net, patches=16, layer="4")
    assert srga_scores(net, patches=16) != srga_scores(net, patches=16, layer="0")


def test_srga_does_not_read_an_upsampler_that_only_enlarges_the_image():
    class Skipped(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.upsample = _cnn(), nn.Upsample(scale_factor=2)

        def forward(self, image):
            return F.interpolate(self.body(image), scale_factor=2) + self.upsample(image)

    result = restorers.diagnose(Skipped(), only="srga", **QUICK)
    assert result.notes == ["SRGA's features are the input of the layer 'body.4'."]


def test_dropout_that_ignores_eval_mode_is_pointed_out():
    assert "random" in restorers.diagnose(Function(F.dropout), size=24).notes[0]


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("equivariant", TINY),
        ("restormer", {"dim": 4, "depths": [1, 1], "num_heads": [1, 1], "refinement_depth": 0}),
    ],
)
def test_our_other_backbones(preset, options):
    net = perturb(restorers.build(preset, **options))
    result = restorers.diagnose(net, float64=True, **QUICK)
    assert (max(result.turn_error, result.flip_error) < 1e-10) == (preset == "equivariant")
    assert result.ntk > 1 and result.srga > 0 and net.first.weight.dtype == torch.float32
    assert feature_layer(Probe(net)) == ("upsampler" if preset == "equivariant" else "last")


def test_the_tables_columns_use_new_weights_and_the_training_degradation(device):
    seeds, degraded = [], []

    def fresh(seed):
        seeds.append(seed)
        return _cnn()

    def degrade(image):
        degraded.append(image.dtype)
        return (image / 255 + 0.1).astype(np.float32)

    net = _cnn()
    columns = table_columns(net, fresh, device, degrade)
    assert list(columns) == ["shift_error", "turn_error", "flip_error", "ntk", "srga"]
    assert all(map(math.isfinite, columns.values()))
    assert seeds == [0, 1, 2] and set(degraded) == {np.dtype("uint8")}


def test_a_denoiser_is_measured_on_the_noise_that_it_was_trained_for():
    net = _cnn()
    clean, noisy = (restorers.diagnose(net, only="srga", sigma=x, **QUICK) for x in (None, 25))
    net.trained_for = {"task": "denoising", "test_sigma": [15, 25, 50]}
    assert restorers.diagnose(net, only="srga", **QUICK).srga == noisy.srga != clean.srga


def test_a_model_with_a_large_stride_needs_larger_patches():
    net = nn.Sequential(nn.Conv2d(3, 3, 32, 32), nn.ConvTranspose2d(3, 3, 32, 32))
    with pytest.raises(ValueError, match=r"3, 16, 16\): .* give another size or patch_size"):
        restorers.diagnose(net, patches=16)
    result = restorers.diagnose(net, patches=16, patch_size=32)
    assert result.srga > 0 and result.shift_error > 0.01


def test_the_command_on_a_checkpoint(tmp_path, capsys):
    net = perturb(restorers.build("swinir-light", attention="tea", **TINY))
    restorers.save(net, file := tmp_path / "a $\\nothing$ [red].safetensors")
    flags = ("--size", 48, "--patches", 32, "--shifts", 2, "--out", tmp_path / "pictures")
    status, out, _ = _run(capsys, file, *flags, "--json")
    result, wanted = json.loads(out), restorers.diagnose(net, **QUICK)
    assert status == 0 and np.shape(result["shift_map"]) == (3, 3)
    for key in ("turn_error", "ntk", "srga"):
        assert result[key] == pytest.approx(getattr(wanted, key), rel=0.01)
    assert len(result["pictures"]) == 3
    assert all(Image.open(path).width > 400 for path in result["pictures"])


def test_the_command_on_a_block_and_a_preset(capsys):
    status, out, _ = _run(capsys, "tea:pool=slots,dim=8", "--json")
    assert status == 0 and json.loads(out)["shift_error"] < 1e-10
    preset = "swinir-light:dim=8,depths=[1],num_heads=1"
    status, out, notes = _run(capsys, preset, "--attention", "window", "--size", 48)
    assert status == 0 and "shift error" in out and "NTK" in out and "No SRGA" in notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["slidng"], "sliding"),
        (["tea", "--only", "ntks"], "ntk"),
        (["tea:pool=slot"], "slots"),
        (["tea", "--size", 3], "at least 24"),
        (["tea", "--out", "x", "--shifts", 50], "from 1 to 32"),
        (["tea", "--out", "x", "--pixel", "500,2"], "outside the image"),
        (["tea", "--pixel", "middle"], "ROW,COLUMN"),
        (["tea", "--shifts", 3], "--out"),
        (["tea", "--layer", "block.prj"], "block.proj"),
        (["tea", "--set", "only=ntk"], "no option"),
        (["tea", "--sigma", 0.1], "0 to 255"),
        (["bicubic"], "--scale"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = _run(capsys, *arguments)
    assert status == 1 and not out and message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.Flatten(), r"gave \(1, 3072\)"),
        (nn.Conv2d(3, 3, 3), r"gave \(1, 3, 30, 30\)"),
        (_cnn(4), "pass channels="),
        (Function(lambda x: (x, x)), "gave a tuple"),
        (Function(lambda x: x + torch.zeros(32, 32)), r"96\): .* must take several sizes"),
        (Function(lambda x: torch._assert(x.shape[2] == 64, "not 64")), "not 64. It must take"),
    ],
)
def test_a_module_that_does_not_map_images_to_images_is_refused(net, message):
    with pytest.raises(ValueError, match=message):
        restorers.diagnose(net)


def test_what_a_model_lacks_is_left_out_with_a_note():
    result = restorers.diagnose("bicubic", scale=2, size=48)
    assert result.flip_error < 1e-4 and result.ntk is result.srga is None and len(result.notes) == 2
    block = restorers.diagnose(perturb(attnzoo.build("window", dim=8)), size=48)
    assert block.shift_error > 0.01


def test_offsets_that_are_all_zero_can_be_drawn(tmp_path):
    net, image = restorers.build("swinir-light", attention="tea", **TINY), torch.rand(1, 3, 5, 7)
    figure = pictures.draw_offsets(learned_offsets(net, image), image)
    assert Image.open(pictures.save_picture(figure, tmp_path / "offsets.png")).width > 400


@pytest.mark.parametrize("pool", ["polyphase", "slots"])
def test_a_restorer_with_exact_pooling_swaps_saves_and_exports(pool, tmp_path):
    net = perturb(restorers.build("swinir-light", attention="sliding", **TINY))
    image = torch.rand(1, 3, 19, 22)
    before = net(image)
    attnzoo.swap(net, "tea", pool=pool)
    torch.testing.assert_close(net(image), before)
    restorers.save(perturb(net), tmp_path / "model.safetensors")
    torch.testing.assert_close(restorers.load(tmp_path / "model.safetensors")(image), net(image))
    pytest.importorskip("onnxscript")
    attnzoo.swap(net, "downsampled", pool=pool)
    assert restorers.export(perturb(net), tmp_path / "model.onnx").difference < 1e-4
