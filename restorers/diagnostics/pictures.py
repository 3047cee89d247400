"""The diagnostics, drawn. Each function returns a figure, and none touches pyplot."""

import io
import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator
from torch import Tensor

from restorers.diagnostics.influence import LayerOffsets
from restorers.files import write_atomically

SMALLEST_ERROR = 1e-6  # about float32's rounding
FAINTEST = 1e-5  # of the strongest dependence
ARROWS = 24  # along the longer side
_MARK = "#00e5ff"


def draw_shifts(errors: Mapping[str, np.ndarray]) -> Figure:
    """A heat map for each result of `shift_errors`, on one logarithmic scale."""
    figure, panels = _panels(list(errors), columns=5)
    for axes, each in zip(panels, errors.values(), strict=True):
        heat = axes.imshow(
            each.clip(SMALLEST_ERROR, 1), cmap="magma", norm=LogNorm(SMALLEST_ERROR, 1)
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MultipleLocator(4 * math.ceil(len(each) / 20)))
        if each.max() <= SMALLEST_ERROR:
            words = f"flat\nlargest error {each.max():.0e}" if each.any() else "flat\nno error"
            axes.text(
                0.5, 0.5, words, c="white", ha="center", va="center", transform=axes.transAxes
            )
        axes.set(xlabel="shift right (pixels)", ylabel="shift down")
        axes.tick_params(length=0)
        axes.label_outer()
    bar = _colour_bar(figure, heat, panels, "equivariance error")
    bar.set_ticks([SMALLEST_ERROR, 1e-4, 1e-2, 1], labels=["≤ 1e-6", "1e-4", "1e-2", "1"])
    return figure


def draw_dependence(
    maps: Mapping[str, np.ndarray], image: Tensor, pixel: tuple[int, int]
) -> Figure:
    """Each result of `dependence` over its image. Pixels with no influence at all stay grey."""
    figure, panels = _panels(list(maps), columns=4)
    for axes, each in zip(panels, maps.values(), strict=True):
        axes.imshow(0.6 + 0.4 * _pixels(image).mean(2), cmap="gray", vmin=0, vmax=1)
        shares = np.ma.masked_where(each == 0, (each / (each.max() or 1)).clip(FAINTEST))
        heat = axes.imshow(shares, cmap="magma", norm=LogNorm(FAINTEST, 1))
        axes.plot(pixel[1], pixel[0], "o", color=_MARK, fillstyle="none", ms=8, mew=1.5)
        axes.set(xticks=[], yticks=[])
    bar = _colour_bar(figure, heat, panels, "influence on the ringed pixel")
    bar.set_ticks([FAINTEST, 1e-3, 1e-1, 1], labels=["≤ 1e-5", "1e-3", "0.1", "1"])
    return figure


def draw_offsets(layers: Mapping[str, LayerOffsets], image: Tensor) -> Figure:
    """Arrows over the image, for the one of `learned_offsets` that varies most across it."""
    name = max(layers, key=lambda key: layers[key].spread)
    offsets, pixels = layers[name], _pixels(image)
    height, width = offsets.keys.shape[:2]
    stride = 2 ** max(round(math.log2(len(pixels) / height)), 0)  # of a U-shaped model's level
    step = math.ceil(max(height, width) / ARROWS)
    rows, columns = np.mgrid[step // 2 : height : step, step // 2 : width : step]
    arrows = np.stack(offsets)[:, rows, columns] * stride
    lengths = np.linalg.norm(arrows, axis=-1)
    long = float(np.quantile(lengths, 0.98)) or 1
    zoom = math.ceil(1.3 * step * stride / long)
    figure, panels = _panels(["keys", "values"], 2, inches=4.2)
    for axes, each, length in zip(panels, arrows, lengths, strict=True):
        axes.imshow(0.55 * pixels.mean(2), cmap="gray", vmin=0, vmax=1)
        x, y = ((place + 0.5) * stride - 0.5 for place in (columns, rows))
        style = {"angles": "xy", "scale_units": "xy", "scale": 1 / zoom, "width": 0.005}
        drawn = axes.quiver(x, y, each[..., 1], each[..., 0], length, cmap="spring", **style)
        drawn.set_clim(0, long)
        axes.set(xticks=[], yticks=[])
        axes.set(xlim=(-0.5, pixels.shape[1] - 0.5), ylim=(len(pixels) - 0.5, -0.5))
    _colour_bar(figure, drawn, panels, "offset (pixels)")
    enlarged = f"; arrows {zoom} times their length" if zoom > 1 else ""
    figure.supxlabel(f"Where {name} reads from{enlarged}", fontsize=10, parse_math=False)
    return figure


def save_picture(figure: Figure, path: Path) -> Path:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110, bbox_inches="tight", metadata={"Software": None})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
    return path


def _panels(
    titles: list[str], columns: int, inches: float | None = None
) -> tuple[Figure, list[Any]]:
    columns = min(columns, len(titles))
    rows, inches = math.ceil(len(titles) / columns), inches or (2.0 if columns > 1 else 4.0)
    size = (inches * columns + 1.2, (inches + 0.25) * rows + 0.3)
    figure, panels = Figure(figsize=size, layout="compressed"), []
    grid = figure.add_gridspec(rows, columns)
    for index, title in enumerate(titles):
        axes = figure.add_subplot(grid[index])
        lines = textwrap.fill(title, round(11 * inches))
        axes.set_title(lines, fontsize=11, parse_math=False)  # a name may hold dollar signs
        axes.spines[:].set_visible(False)
        panels.append(axes)
    return figure, panels


def _colour_bar(figure: Figure, drawn: Any, panels: list[Any], label: str) -> Any:
    bar: Any = figure.colorbar(drawn, ax=panels, label=label, pad=0.015)
    bar.outline.set_visible(False)
    bar.minorticks_off()
    return bar


def _pixels(image: Tensor) -> np.ndarray:
    """(H, W, 3), from a batch of one with any channels."""
    planes = image[0, :3] if image.shape[1] >= 3 else image[0, :1].expand(3, -1, -1)
    return planes.detach().permute(1, 2, 0).float().clamp(0, 1).cpu().numpy()
