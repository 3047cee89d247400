"""Redraws docs/pictures/attention-maps.png: where one query looks, in each block."""

import torch
from draw_equivariance import PIXEL, face, save
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import attnzoo
from attnzoo.testing import perturb

DIM, COLUMNS, FAINTEST = 64, 6, 1e-3


def weights(name: str, image: torch.Tensor) -> torch.Tensor:
    """The mean over the heads, as shares of the largest."""
    torch.manual_seed(0)
    embedding = torch.nn.Conv2d(3, DIM, 3, padding=1, padding_mode="replicate")
    x = torch.nn.functional.layer_norm(embedding(image - 0.5).permute(0, 2, 3, 1), (DIM,))
    found = attnzoo.attention_map(perturb(attnzoo.build(name, DIM)), x, PIXEL)[0].abs().mean(0)
    return found / found.max()


def gallery() -> Figure:
    image, names = face(), attnzoo.names()
    rows = -(-len(names) // COLUMNS)
    figure = Figure(figsize=(1.5 * COLUMNS + 0.8, 1.7 * rows), layout="constrained")
    panels = figure.subplots(rows, COLUMNS).flatten()
    for axes in panels:
        axes.set_axis_off()
    for axes, name in zip(panels, names, strict=False):
        axes.imshow(0.6 + 0.4 * image[0].mean(0), cmap="gray", vmin=0, vmax=1)
        shares = weights(name, image)
        shares = shares.clamp(min=FAINTEST).masked_fill(shares == 0, torch.nan)
        heat = axes.imshow(shares, cmap="magma_r", norm=LogNorm(FAINTEST, 1))
        axes.plot(PIXEL[1], PIXEL[0], "o", color="#00e5ff", fillstyle="none", ms=8, mew=1.2)
        axes.set_title(name, fontsize=10)
    figure.colorbar(heat, ax=panels, shrink=0.6, label="weight, over the largest (grey: none)")
    return figure


if __name__ == "__main__":
    save(gallery(), "attention-maps")
