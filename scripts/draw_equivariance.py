"""Redraws docs/pictures, and rewrites the measured table of docs/equivariance.md."""

import argparse
import re
from pathlib import Path

import skimage.data
from PIL import Image

import attnzoo
from restorers import diagnose, load
from restorers.cli.options import block
from restorers.data.resize import downscale
from restorers.diagnostics import dependence, learned_offsets, pictures, samples, shift_errors
from restorers.diagnostics.probe import Probe
from restorers.diagnostics.subjects import open_subject

DOCS = Path(__file__).parents[1] / "docs"
START, END = (
    "<!-- measured: written by scripts/draw_equivariance.py -->",
    "<!-- end of measured -->",
)

BLOCKS = [
    "global",
    "global:position=none",
    "window",
    "sliding",
    "sliding:rel_pos_bias=false",
    "adaptive",
    "downsampled",
    "downsampled:pool=polyphase",
    "downsampled:pool=slots",
    "tea",
    "tea:pool=polyphase",
    "tea:pool=slots",
    "channel",
    "group",
    "group:group=c4",
    "group:encoding=gsa",
]
RESTORERS = ["swinir-light", "teaformer-light", "equivariant"]
SHIFTED = {
    "window (Swin)": "window",
    "sliding": "sliding",
    "tea, average pool": "tea",
    "tea, polyphase pool": "tea:pool=polyphase",
}
PIXEL = (21, 26)


def arguments(text: str) -> dict:
    options = block(text)
    return {"model": options.pop("name"), **options}


def probe(text: str) -> Probe:
    return Probe(open_subject(**arguments(text)).net, double=True)


def save(figure: pictures.Figure, name: str) -> None:
    """With a palette, which makes the file a third as large."""
    path = pictures.save_picture(figure, DOCS / "pictures" / f"{name}.png")
    with Image.open(path) as picture:
        picture.convert("RGB").quantize(kmeans=1, method=Image.Quantize.MAXCOVERAGE).save(path)


def face() -> samples.Tensor:
    """From NASA's portrait of Eileen Collins, which is in the public domain."""
    return samples.as_input(downscale(skimage.data.astronaut()[24:216, 128:320], 4), 3)[None]


def draw_shifts() -> None:
    errors = {title: shift_errors(probe(text), 16) for title, text in SHIFTED.items()}
    save(pictures.draw_shifts(errors), "shifts")


def draw_dependence() -> None:
    image = face()
    maps = {name: dependence(probe(name), image, PIXEL) for name in BLOCKS if ":" not in name}
    save(pictures.draw_dependence(maps, image, PIXEL), "dependence")


def draw_offsets(model: str) -> None:
    net, image = load(model), face()
    save(pictures.draw_offsets(learned_offsets(net, image), image), "offsets")


def write_table() -> None:
    lines = ["| model | declares | shift | rotation | flip |", "| --- | --- | --- | --- | --- |"]
    for text in BLOCKS + RESTORERS:
        result = diagnose(**arguments(text), only="equivariance", float64=True, device="cpu")
        errors = (result.shift_error, result.turn_error, result.flip_error)
        cells = [f"**{x:.0e}**" if x < 1e-10 else f"{x:.2g}" for x in errors]
        declared = attnzoo.symmetry.declared(probe(text).net.block) if text in BLOCKS else ()
        names = ", ".join(name for name in attnzoo.registry.SYMMETRIES if name in declared)
        lines.append(f"| `{text}` | {names} | {' | '.join(cells).replace('0e+00', '0')} |")
    page, table = DOCS / "equivariance.md", "\n".join([START, "", *lines, "", END])
    content = re.sub(f"{START}.*{END}", table, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(content, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="some of shifts, dependence, offsets and table")
    parser.add_argument("--model", default="tea-tiny-x4", help="a trained model with offsets")
    given = parser.parse_args()
    parts = {
        "shifts": draw_shifts,
        "dependence": draw_dependence,
        "offsets": lambda: draw_offsets(given.model),
        "table": write_table,
    }
    for part in given.parts or parts:
        parts[part]()
