"""The speed that the project has set itself, and the names that benchmarks and report share."""

from typing import NamedTuple

OURS, FLOOR, SHIPPED = "ours", "floor", "original"
MATRIX_PRODUCT = "matrix product"
TENFOLD = " tenfold"
"""Ends the name of a work that has ten times the pixels of the one without it."""

SECTIONS = {
    "operators": "Operators",
    "models": "Models",
    "blocks": "Blocks",
    "presets": "Presets",
    "plumbing": "Images and start-up",
}
PASSES = {"forward": "forward", "backward": "with backward", "step": "training step"}


class Target(NamedTuple):
    """At most this many ms, unless it is a speed-up over a `peer` or a multiple of work `of`."""

    title: str
    section: str
    work: str
    pass_: str
    must: float
    goal: float
    peer: str | None = None
    of: str | None = None


BEST = "the best peer"


def _operator(title, work, must, goal):
    passes = zip(("forward", "backward"), must, goal, strict=True)
    return [Target(title, "operators", work, *figures) for figures in passes]


EXAMPLE = "crossed"
"""The block that the guide to a new attention builds on the operators."""
ON_SDPA = ("overlapping", "rectangle", "permuted", "anchored", "grid", "category", "topk", EXAMPLE)

_BLOCKS = [
    Target(f"Block {name}", "blocks", name, pass_, 2, 4, "SDPA")
    for name in ON_SDPA
    for pass_ in ("forward", "backward")
]
_EQUIVARIANT = [
    Target("Equivariant", "models", "equivariant", pass_, 1.3, 1.1, of="equivariant untied")
    for pass_ in ("forward", "step")
]

ACCELERATED = " accelerated"
HOSTS = {
    **dict.fromkeys(("SwinIR", "HAT", "DRCT", "SRFormer", "Restormer", "DAT", "OmniSR"), (2, 3)),
    **dict.fromkeys(("Swin2SR", "Uformer", "SCUNet"), (1, 2)),
}
"""How many times as fast as its own code `accelerate` must make each, and the goal."""
TRAINED_HOSTS = {"HAT": (1.5, 2), "DAT": (1.5, 2)}
_ACCELERATED = [
    Target(name + ACCELERATED, "models", name + ACCELERATED, pass_, *figures, SHIPPED)
    for pass_, hosts in (("forward", HOSTS), ("step", TRAINED_HOSTS))
    for name, figures in hosts.items()
]

TARGETS = {
    # For an H100, in bfloat16.
    "cuda": [
        *_operator("Sliding 15", "sliding15", (0.088, 0.29), (0.068, 0.20)),
        *_operator("Sliding 15, 16×64×64", "sliding15 batch", (0.140, 0.46), (0.105, 0.35)),
        *_operator("Sliding 15, dilation 4", "sliding15 dilation4", (0.081, 0.27), (0.062, 0.20)),
        *_operator("Sliding 15, bias", "sliding15 bias", (0.103, 0.55), (0.080, 0.35)),
        *_operator("Shifted window 8, bias", "window8", (0.056, 0.21), (0.040, 0.118)),
        *_operator("Shifted window 16, bias", "window16", (0.062, 0.39), (0.050, 0.25)),
        Target("SwinIR ×4, 192×192", "models", "swinir", "forward", 7.6, 5.1),
        Target("SwinIR ×4, 4×64×64", "models", "swinir", "step", 13.8, 9.2),
        *(
            Target("SwinIR with tea", "models", "swinir tea", pass_, 1.3, 1.15, of="swinir sliding")
            for pass_ in ("forward", "step")
        ),
        Target("SwinIR swapped", "models", "swinir swapped", "forward", 2, 2, SHIPPED),
        Target(
            "SwinIR swapped, optimized",
            "models",
            "swinir swapped optimized",
            "forward",
            2,
            2,
            SHIPPED,
        ),
        Target("Restormer, 512×512", "models", "restormer", "forward", 2, 3, BEST),
        *_ACCELERATED,
        *_EQUIVARIANT,
        *_BLOCKS,
    ],
    # For two cores, in float32.
    "cpu": [
        Target("Sliding 15, 64×64", "operators", "sliding15", "forward", 70, 150, "NATTEN"),
        Target(
            "Sliding 15, 192×192", "operators", "sliding15 192", "forward", 10, 9, of="sliding15"
        ),
        Target("SwinIR-light, 64×64", "models", "swinir-light", "forward", 1.5, 2, SHIPPED),
        Target("SwinIR-light, 192×192", "models", "swinir-light 192", "forward", 2.5, 4, SHIPPED),
        Target("SwinIR, 192×192", "models", "swinir 192", "forward", 1.5, 2, SHIPPED),
        Target("SwinIR swapped, 192×192", "models", "swinir swapped", "forward", 1.3, 1.3, SHIPPED),
        Target("SwinIR-light, 4×64×64", "models", "swinir-light", "step", 1.5, 2, SHIPPED),
        *_ACCELERATED,
        *_EQUIVARIANT,
        *_BLOCKS,
    ],
}


def is_target(kind, section, work, pass_):
    """Whether a target for this kind of device is judged by the work's time."""
    return any(
        (target.section, target.pass_) == (section, pass_) and work in (target.work, target.of)
        for target in TARGETS[kind]
    )
