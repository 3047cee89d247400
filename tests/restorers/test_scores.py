import numpy as np
import pytest
import torch
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import restorers
from restorers.devices import peak_memory
from restorers.metrics.fidelity import box_ssim, luma, psnr, ssim
from restorers.models.baselines import Bicubic
from restorers.tasks.protocol import Protocol


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("on_luma", "expected"), [(False, 48.13), (True, 49.45)])
def test_flat_grey_100_against_101(on_luma, expected, channels):
    restored, clean = np.full((16, 16, channels), 100 / 255), np.full((16, 16, channels), 101)
    scores = Protocol(on_luma=on_luma).score(restored, clean)
    assert scores["psnr"] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("seed", range(6))
def test_metrics_agree_with_scikit_image(seed):
    random = np.random.default_rng(seed)
    shape = (*random.integers(11, 60, 2), 3 if seed % 2 else 1)
    a = random.integers(256, size=shape, dtype=np.uint8)
    b = (a + random.normal(0, 30, shape)).clip(0, 255).astype(np.uint8)
    theirs = structural_similarity(
        a, b, channel_axis=2, gaussian_weights=True, use_sample_covariance=False, data_range=255
    )
    assert ssim(a, b) == pytest.approx(theirs, abs=1e-10)
    flat = structural_similarity(a, b, channel_axis=2)
    assert box_ssim(a, b) == pytest.approx(flat, abs=1e-10)
    assert psnr(a, b) == pytest.approx(peak_signal_noise_ratio(a, b), abs=1e-10)
    np.testing.assert_allclose(luma(a), rgb2ycbcr(np.broadcast_to(a, (*shape[:2], 3)))[..., :1])


def test_the_output_is_clamped_and_rounded_and_its_border_ignored():
    clean = np.full((20, 20, 3), 255, np.uint8)
    restored = np.pad(np.full((12, 12, 3), 1.5), ((4, 4), (4, 4), (0, 0)))
    restored[10, 10] = 254.6 / 255
    scores = Protocol(4, on_luma=True).score(restored, clean)
    assert (scores["psnr"], scores["ssim"]) == (np.inf, pytest.approx(1))
    assert Protocol(3, on_luma=True).score(restored, clean)["psnr"] < 20


@pytest.mark.parametrize(
    ("name", "scale", "expected_psnr", "expected_ssim"),
    [
        ("Set5", 2, 33.678, 0.9304),
        ("Set5", 3, 30.404, 0.8690),
        ("Set5", 4, 28.431, 0.8113),
        ("Set14", 2, 30.329, 0.8700),
        ("Set14", 4, 26.093, 0.7049),
    ],
)
def test_bicubic_gets_its_known_scores(public_data, name, scale, expected_psnr, expected_ssim):
    if not (public_data / name).exists():
        pytest.skip(f"ATTNZOO_DATA does not hold {name}")
    scores = restorers.evaluate("bicubic", name, scale=scale)
    assert scores.psnr == pytest.approx(expected_psnr, abs=0.01)
    assert scores.ssim == pytest.approx(expected_ssim, abs=3e-4)


def test_scores_are_float32_whatever_surrounds_them(tiny):
    net = restorers.build("swinir-light", **tiny["model"] | {"image_skip": False})
    plain = restorers.evaluate(net, tiny["test_data"])
    with torch.autocast("cpu", torch.bfloat16):
        assert restorers.evaluate(restorers.optimize(net), tiny["test_data"]) == plain
    assert net.training


def test_what_cannot_be_scored_is_named(tiny, tmp_path, photo, write_image):
    with pytest.raises(ValueError, match=r"dot\.png is too small to score"):
        restorers.evaluate(Bicubic(4), write_image(tmp_path / "dot.png", photo(0, 3, 40)))
    with pytest.raises(ValueError, match="upscales by 4, not by 2"):
        restorers.evaluate(Bicubic(4), tiny["test_data"], scale=2)
    net = restorers.build("swinir-light", **tiny["model"])
    torch.nn.init.constant_(net.first.weight, torch.nan)
    with pytest.raises(FloatingPointError, match=r"3\.png is not finite"):
        restorers.evaluate(net, tiny["test_data"])


def test_peak_memory_counts_what_is_alive_at_once(device):
    def work():
        for _ in range(5):
            torch.ones(2**18, device=device).exp()

    assert peak_memory(work, device) == pytest.approx(2 * 2**20, rel=0.01)


def test_profile_counts_a_block_and_a_restorer(brief_timing):
    block = restorers.profile("TEA", size=(8, 12), dim=16, backend="reference", device="cpu")
    assert block.macs == restorers.profile("tea", size=(8, 12), dim=16).macs > 0
    assert "reference" in block.backend
    assert (block.dtype, block.mode, block.input_size) == ("float32", "eager", "1x8x12x16")
    cost = restorers.profile("swinir-light", size=8, scale=2)
    assert cost.params == 910_152
    assert cost.latency_ms > 0
    assert cost.peak_memory_mb > 0


def test_tf32_is_off_while_scoring_and_back_afterwards(tiny, request):
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    net, seen = restorers.build("swinir-light", **tiny["model"]), set()
    net.groups.register_forward_hook(lambda *_: seen.add(precisions()))
    restorers.evaluate(net, tiny["test_data"])
    assert seen == {("ieee", "ieee")}
    assert precisions() == ("tf32", "tf32")
