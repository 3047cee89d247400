"""Compiles, but doesn't run, the Triton kernels that are launched on each GPU. It needs none.

    python -m tests.attnzoo.compile_without_gpu --machine-code

Prints a line of JSON for each GPU and piece of work, and fails if a kernel doesn't compile,
doesn't fit the GPU's shared memory, or has a race. TRITON_INTERPRET must not be set.
"""

import argparse
import itertools
import json
from functools import cache, partial

import torch

import attnzoo
import restorers
from attnzoo.backends.triton.backend import TRITON
from attnzoo.ops import indexed_attention, normalize_heads, topk_attention, window_attention
from attnzoo.ops.box import Box
from restorers.configs.reading import read_values
from restorers.models import PRESETS

from .pretend_gpu import GPUS, PretendGPU

ATTENTION = [name for name in TRITON.kernels if name.endswith("_attention")]
SHIPPED = ("tea-tiny-x2", "tea-tiny-x4", "tea-tiny-denoise")


@cache
def shallow(preset):
    """Two layers a level, since every other one is shifted."""
    options = PRESETS[preset].options
    if "refinement_depth" in options:
        return restorers.build(preset, depths=(2,) * len(options["depths"]), refinement_depth=2)
    return restorers.build(preset, depths=(2,))


def train(net, *shape):
    with torch.autocast("cpu", torch.bfloat16):
        restored = net(torch.rand(1, *shape))
    restored.sum().backward()


def use(net):
    """Scores in float32, and restores and trains in bfloat16."""
    with torch.no_grad():
        for mixed in (False, True):
            with torch.autocast("cpu", torch.bfloat16, mixed):
                net(torch.rand(1, 3, 8, 8))
    train(net, 3, 8, 8)


def presets():
    return {name: lambda name=name: use(shallow(name)) for name in PRESETS}


def recipes():
    """The shipped models, and each row of the shipped ablations."""
    configs = {name: read_values(name)[1]["model"] for name in SHIPPED}
    for name in ("quick-ablation", "gpu-ablation"):
        values = read_values(name)[1]
        rows = values["rows"]
        for label in rows:
            block = rows[label] if isinstance(rows, dict) else label
            configs[f"{name} {label}"] = values["model"] | {"attention": block}
    return {name: partial(use, restorers.build(**config)) for name, config in configs.items()}


def sizes():
    """The same work on maps of several sizes."""
    blocks = ["tea", "window", "downsampled"]
    nets = [
        restorers.build("swinir-light", depths=(3,), attention=blocks, scale=2),
        restorers.build("restormer", dim=16, depths=(0, 0), num_heads=(1, 2), refinement_depth=1),
    ]
    block = attnzoo.build("window", dim=180)  # by itself, it gets float32 under autocast

    def work(height, width):
        for net in nets:
            train(net, 3, height, width)
        train(block, height, 9, 180)

    return {str(size): partial(work, *size) for size in [(16, 16), (1, 1), (37, 54)]}


def heads():
    """The widest head that each attention kernel accepts, with its costliest options."""
    sliding, alpha, table = Box.around(15), torch.zeros(2), partial(torch.zeros, 1)
    calls = {
        "sliding": ("box_attention", table(29, 29), sliding, 0.1, False),
        "window": ("box_attention", table(15, 15), Box.fixed(8, 4), 0.1, False),
        "tea": ("tea_attention", table(29, 29), sliding, 0.1, 4, alpha),
        "tea grid 8": ("tea_attention", table(29, 29), sliding, 0.1, 8, alpha),
        "downsampled grid 8": ("downsampled_attention", 0.1, 8),
        "channel": ("channel_attention", torch.ones(1), None),
    }

    def work(dtype, gradients, operator, *options):
        kernel = TRITON.kernels[operator]
        for size in range(256, 0, -1):
            qkv = torch.zeros(1, 2, 2, 3, 1, size, dtype=dtype, requires_grad=gradients).unbind(3)
            if kernel.why_not(*qkv, *options) is None:
                break
        with torch.set_grad_enabled(gradients):
            out = kernel.run(*qkv, *options)
        if gradients:
            (out[0] if isinstance(out, tuple) else out).sum().backward()
        return size

    passes = {"forward": False, "backward": True}
    return {
        f"{name}, {dtype}, {pass_}": partial(work, getattr(torch, dtype), passes[pass_], *call)
        for (name, call), dtype, pass_ in itertools.product(
            calls.items(), ("bfloat16", "float32"), passes
        )
    }


def windows():
    """Training with the field's other windows, on normalised q, in bfloat16."""
    stripes = {"window_size": (64, 128), "window_bias": True}
    calls = {
        "halo": ((1, 1), {"window_size": 16, "halo": 4, "zero_pad": True}),
        "8×32": ((1, 1), {"window_size": (8, 32), "shift": (4, 16), "zero_pad": True}),
        "4×16 with a halo": ((1, 1), {"window_size": (4, 16), "halo": 2}),
        "16×4 with a halo": ((1, 1), {"window_size": (16, 4), "halo": 2}),
        "coarse keys": ((2, 1), {"window_size": 24, "shift": 12}),
        "anchors ask": ((1, 4), stripes),
        "anchors answer": ((4, 1), stripes),
    }

    def work(size, sides, options):
        q, k, v = (torch.zeros(1, n, n, 1, size, dtype=torch.bfloat16) for n in (*sides, sides[1]))
        box = Box.fixed(options["window_size"], halo=options.get("halo", 0))
        y, x = box = box.between(q.shape[1:3], k.shape[1:3])
        pairs = (1, y.queries * x.queries, y.keys * x.keys)
        name, shape = (
            ("window_bias", pairs) if "window_bias" in options else ("bias", box.bias_shape(1))
        )
        q = normalize_heads(q, torch.ones(1, requires_grad=True))
        window_attention(q, k, v, **options | {name: torch.zeros(shape)}).sum().backward()

    return {
        f"{name}, heads of {size}": partial(work, size, *call)
        for (name, call), size in itertools.product(calls.items(), (10, 30, 45))
    }


def blocks():
    """The field's blocks at its usual width: scored in float32, and trained in either type."""

    def work(name, mixed):
        block = attnzoo.build_at(name, 180, num_heads=6, layer_index=3)  # a shifted layer
        x = torch.zeros(1, 8, 8, 180, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16, mixed):
            with torch.no_grad():
                block(x)
            y = block(x)
        y.sum().backward()

    names = "overlapping", "rectangle", "permuted", "anchored", "grid", "category", "topk"
    types = {"bfloat16": True, "float32": False}
    return {f"{x}, {dtype}": partial(work, x, types[dtype]) for x in names for dtype in types}


def sparse():
    """Training with listed keys, and with the largest top-k window that is accepted."""

    def inputs(dtype, size):
        return torch.zeros(1, 4, 4, 3, 6, size, dtype=dtype, requires_grad=True).unbind(3)

    def listed(dtype, size, count):
        index, bias = torch.zeros(1, 4, 4, 1, count, dtype=torch.int64), torch.zeros(6, count)
        indexed_attention(*inputs(dtype, size), index, bias).sum().backward()

    def pruned(dtype):
        qkv, kernel = inputs(dtype, 30), TRITON.kernels["pruned_attention"]
        side = next(n for n in range(127, 0, -2) if not kernel.why_not(*qkv, None, Box.around(n)))
        topk_attention(*qkv, side, 64, torch.zeros(6, 2 * side - 1, 2 * side - 1)).sum().backward()
        return side

    works = {}
    for dtype in ("bfloat16", "float32"):
        works[f"largest top-k, {dtype}"] = partial(pruned, getattr(torch, dtype))
        for size, count in ((30, 16), (128, 64), (8, 1)):
            work = partial(listed, getattr(torch, dtype), size, count)
            works[f"{count} listed, heads of {size}, {dtype}"] = work
    return works


SUBJECTS = {x.__name__: x for x in (presets, recipes, heads, sizes, windows, blocks, sparse)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, choices=GPUS, default=GPUS)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--only", nargs="+", metavar="WORK", help="pieces of work, such as presets")
    parser.add_argument(
        "--machine-code", action="store_true", help="go on past the allocation of shared memory"
    )
    options = parser.parse_args()
    gpu = PretendGPU(options.machine_code)
    for capability, subject in itertools.product(options.gpus, options.subjects):
        gpu.become(capability)
        for name, work in SUBJECTS[subject]().items():
            if options.only and name not in options.only:
                continue
            gpu.launched.clear()
            with attnzoo.use_backend("triton"), attnzoo.explain_backends() as choices:
                head = work()
            attention = (x for x in choices if x.operator in ATTENTION)
            found = {
                "gpu": capability,
                "subject": subject,
                "work": name,
                "head": head,
                "refusals": sorted({x.declined["triton"] for x in attention if x.declined}),
                "shared_memory": {key: x.metadata.shared for key, x in gpu.launched.items()},
            }
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
