"""PSNR, SSIM and MAE of (H, W, C) arrays on the scale 0 to 255, computed in float64."""

import math

import cv2
import numpy as np

PEAK = 255.0
SSIM_WINDOW = 11
_SSIM_SIGMA = 1.5
_BOX = 7


def luma(image: np.ndarray) -> np.ndarray:
    """MATLAB's studio-range Y, not rounded. Grey counts as RGB with equal channels."""
    return 16 + (image * (np.array([65.481, 128.553, 24.966]) / PEAK)).sum(2, keepdims=True)


def psnr(image: np.ndarray, reference: np.ndarray) -> float:
    _check_shapes(image, reference)
    error = np.square(np.subtract(image, reference, dtype=np.float64)).mean()
    return 10 * math.log10(PEAK**2 / error) if error else math.inf


def ssim(image: np.ndarray, reference: np.ndarray) -> float:
    """Wang et al. 2004: a Gaussian window, at every place where it fits, over all channels."""
    return _ssim(image, reference, cv2.getGaussianKernel(SSIM_WINDOW, _SSIM_SIGMA), 1)


def box_ssim(image: np.ndarray, reference: np.ndarray) -> float:
    """scikit-image's default, as DPDD and all-in-one papers use: flat, with sample variances."""
    return _ssim(image, reference, np.full(_BOX, 1 / _BOX), _BOX**2 / (_BOX**2 - 1))


def mae(image: np.ndarray, reference: np.ndarray) -> float:
    """On the scale 0 to 1, as papers give it."""
    _check_shapes(image, reference)
    return float(np.abs(np.subtract(image, reference, dtype=np.float64)).mean() / PEAK)


def _ssim(image: np.ndarray, reference: np.ndarray, taps: np.ndarray, correction: float) -> float:
    _check_shapes(image, reference)
    if min(image.shape[:2]) < len(taps):
        raise ValueError(f"SSIM needs {len(taps)} pixels a side, but got {image.shape[:2]}")
    inner = slice(len(taps) // 2, -(len(taps) // 2))

    def local_mean(values: np.ndarray) -> np.ndarray:
        return cv2.sepFilter2D(values, -1, taps, taps)[inner, inner]

    x, y = image.astype(np.float64), reference.astype(np.float64)
    c1, c2 = (0.01 * PEAK) ** 2, (0.03 * PEAK) ** 2 / correction
    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance = local_mean(x * y) - product
    variances = local_mean(x * x + y * y) - squares
    similarity = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return float(similarity.mean())


def _check_shapes(image: np.ndarray, reference: np.ndarray) -> None:
    if image.shape != reference.shape:
        raise ValueError(f"the images differ in shape: {image.shape} and {reference.shape}")
