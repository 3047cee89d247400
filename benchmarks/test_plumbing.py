"""What runs around a model, always on the CPU: image files, resizing, metrics and start-up."""

import subprocess
import sys
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data, metrics

from restorers.data.images import read_image
from restorers.data.resize import downscale
from restorers.metrics.fidelity import box_ssim, psnr, ssim

from .cases import ON_GPU, Case, shape_of
from .targets import OURS

pytestmark = pytest.mark.skipif(ON_GPU, reason="it is timed in a run on the CPU")

SIZES = {"small": (320, 480), "large": (1356, 2040)}  # as in BSD100 and DIV2K
GAUSSIAN = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}

WORKS = {
    "read PNG": {
        OURS: lambda file, image, other: read_image(file),
        "Pillow": lambda file, image, other: np.asarray(Image.open(file)),
    },
    "shrink ×4": {OURS: lambda file, image, other: downscale(image, 4)},
    "PSNR": {
        OURS: lambda file, *pair: psnr(*pair),
        "scikit-image": lambda file, *pair: metrics.peak_signal_noise_ratio(*pair),
    },
    "SSIM": {
        OURS: lambda file, *pair: ssim(*pair),
        "scikit-image": lambda file, *pair: metrics.structural_similarity(*pair, **GAUSSIAN),
    },
    "flat SSIM": {
        OURS: lambda file, *pair: box_ssim(*pair),
        "scikit-image": lambda file, *pair: metrics.structural_similarity(*pair, channel_axis=2),
    },
}
COMMANDS = {
    "--help": [],
    "list": [],
    "eval": ["tea-tiny-x2", "--data", "{folder}/photo.png"],
    "restore": ["{folder}/photo.png", "-o", "{folder}/big.png", "--overwrite"],
}


def _photo(folder, size):
    image = cv2.resize(data.coffee(), size[::-1], interpolation=cv2.INTER_CUBIC)
    Image.fromarray(image).save(folder / "photo.png")
    return folder / "photo.png", image, cv2.blur(image, (3, 3))


def _cases():
    for work, contenders in WORKS.items():
        for name, size in SIZES.items():
            for contender, function in contenders.items():
                case = Case("plumbing", f"{work} {name}", "forward", contender, shape_of(*size, 3))
                yield case.param(function, size)


@pytest.mark.parametrize(("case", "function", "size"), list(_cases()))
def test_images(measure, case, function, size, tmp_path):
    measure(lambda: (partial(function, *_photo(tmp_path, size)), None))


@pytest.mark.parametrize(
    ("case", "command"),
    [Case("plumbing", f"attnzoo {x}", "forward", OURS, "64×64×3").param(x) for x in COMMANDS],
)
def test_start_up(measure, case, command, tmp_path):
    """A whole process, on an image so small that nearly all of its time is the start."""
    _photo(tmp_path, (64, 64))
    options = (each.format(folder=tmp_path) for each in COMMANDS[command])
    line = [sys.executable, "-m", "restorers", command, *options]
    measure(lambda: (partial(subprocess.run, line, check=True, capture_output=True), None))
