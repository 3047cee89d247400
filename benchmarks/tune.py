"""Times other launch settings for the Triton kernels behind the GPU's targets.

Each candidate changes one thing in one kernel, and must give the default's result, twice. The best
is printed beside the default, as Markdown. No source is changed.
"""

import argparse
import itertools
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.runtime.jit import KernelInterface

import attnzoo
from attnzoo.backends.triton import conv, matmul
from attnzoo.backends.triton.backend import INTERPRETING, TRITON
from attnzoo.dispatch.registry import OPERATORS
from attnzoo.dispatch.variants import leaves, mapped, variant_of
from attnzoo.symmetry import relative_error

from . import test_models, test_operators, timing
from .cases import DEVICE, ON_GPU
from .targets import TENFOLD, is_target

HALF = torch.float16 if INTERPRETING else torch.bfloat16
TOLERANCE = 0.02  # another order of sums rounds some results the other way
OPTIONS = {"num_warps": (2, 4, 8), "num_stages": (1, 2, 3, 4), "maxnreg": (None, 96, 128, 168)}
DEFAULTS = {"num_warps": 4, "num_stages": 1, "maxnreg": None}
TOO_SHORT = ("_prepare", "_gather", "_column_sums", "_stack", "bias_gradient")
TINY = {
    "swinir": {"dim": 32, "depths": (1,), "num_heads": 1, "upsampler": "direct"},
    "restormer": {"dim": 16, "depths": (1, 0), "num_heads": (1, 1), "refinement_depth": 0},
}


class Knob(NamedTuple):
    """A kernel, whose launch options change, or a kind of matrix tile, whose fields do."""

    name: str
    is_tile: bool

    def __str__(self):
        return f"{self.name} tile" if self.is_tile else self.name


@contextmanager
def launching(knob=None, change=None):
    """Applies one change to the launches inside, and collects each knob's setting."""
    settings, tile_for, subscript = {}, matmul.tile_for, KernelInterface.__getitem__

    def changed(own, setting):
        return settings.setdefault(own, setting | change if own == knob else setting)

    def tile(kind, width, depth, whole_rows=False):
        own = Knob(f"{kind} {depth}→{width}", True)
        return matmul.Tile(**changed(own, asdict(tile_for(kind, width, depth, whole_rows))))

    def launcher(kernel, grid):
        def launch(*args, **options):
            own = Knob(kernel.fn.__name__, False)
            if "T" not in kernel.arg_names and own.name not in TOO_SHORT:
                settings[own] = DEFAULTS | {key: options[key] for key in OPTIONS if key in options}
                options |= change if own == knob else {}
            return subscript(kernel, grid)(*args, **options)

        return launch

    with (
        mock.patch.object(matmul, "tile_for", tile),
        mock.patch.object(conv, "tile_for", tile),
        mock.patch.object(KernelInterface, "__getitem__", launcher),
    ):
        yield settings


def candidates(knob, default):
    if knob.is_tile:
        span = default["parts"] * default["columns"]
        changes = [{"rows": rows, "warps": warps} for rows in (64, 128) for warps in (4, 8)]
        changes += [{"depth": depth} for depth in (32, 64, 128)]
        changes += [{"stages": stages} for stages in (2, 3, 4)]
        changes += [{"parts": span // n, "columns": n} for n in (32, 64, 128) if span % n == 0]
        if knob.name.startswith(("norm", "forward", "conv", "weight")):  # need no whole rows
            changes.append({"parts": 1})
    else:
        changes = [{key: value} for key, values in OPTIONS.items() for value in values]
    return [change for change in changes if default | change != default]


class Call:
    """One call of an operator, as a piece of work made it, with its backward pass if it had one."""

    def __init__(self, variant, args):
        def leaf(x):
            if not isinstance(x, torch.Tensor):
                return x
            return x.detach().requires_grad_(variant.gradients and x.requires_grad)

        self.variant, self.args, self._douts = variant, mapped(leaf, args), None

    def __str__(self):
        return f"{self.variant} on {'×'.join(map(str, self.args[0].shape[:3]))}"

    def __call__(self):
        variant = self.variant
        autocast = torch.autocast(DEVICE.type, HALF, bool(variant.autocast), cache_enabled=False)
        with torch.set_grad_enabled(variant.gradients), autocast:
            outputs = leaves(TRITON.kernels[variant.operator].run(*self.args))
        if variant.operator == "box_attention":
            del outputs[1]  # no block uses the log-sum-exp's gradient
        inputs = [x for x in leaves(self.args) if getattr(x, "requires_grad", False)]
        if not inputs:
            return outputs
        self._douts = self._douts or [torch.randn_like(y) for y in outputs]
        grads = torch.autograd.grad(outputs, inputs, self._douts)
        return [*(y.detach() for y in outputs), *grads]

    def results(self):
        """Here torch fills new tensors with NaN, so a value that is never written shows."""
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return self()
        finally:
            torch.use_deterministic_algorithms(False)


def calls_in(work):
    """Each distinct call that `work` makes of our kernels, and how often it does."""
    calls, counts = {}, Counter()

    def record(name, run, *args):
        variant = variant_of("triton", OPERATORS[name], args)
        key = variant, args[0].shape
        calls.setdefault(key, Call(variant, args))
        counts[key] += 1
        return run(*args)

    recorders = {
        name: kernel._replace(run=partial(record, name, kernel.run))
        for name, kernel in TRITON.kernels.items()
    }
    with mock.patch.dict(TRITON.kernels, recorders), attnzoo.use_backend("triton"):
        work()
    return {key: (call, counts[key]) for key, call in calls.items()}


def _operator(work, pass_, tiny):
    work = work._replace(batch=1, size=(4, 4), heads=1) if tiny else work
    test_operators.ours(work, pass_).call()


def _model(work, pass_, tiny):
    work = work._replace(batch=1, size=(4, 4), options=TINY[work.preset]) if tiny else work
    net = work.build().to(DEVICE)
    for weight in net.parameters():  # a branch that starts at zero would hide a fault
        weight.data += 0.01 * torch.randn_like(weight)
    with torch.set_grad_enabled(pass_ == "step"), torch.autocast(DEVICE.type, HALF):
        net(work.images() / 255)


def works(group, tiny):
    """By name, the targets of one group, each as a call."""
    if group == "operators":
        rows = itertools.product(test_operators.WORKS.items(), ("forward", "backward"))
        return {
            f"{name}, {pass_}": partial(_operator, work, pass_, tiny)
            for (name, (work, _)), pass_ in rows
            if is_target("cuda", "operators", name, pass_)
        }
    return {
        f"{name}, {pass_}": partial(_model, work, pass_, tiny)
        for name, pass_, work, _ in test_models.GPU_MODELS
        if work.preset == group and "swapped" not in name and not name.endswith(TENFOLD)
    }


def knobs(groups, tiny):
    """Each knob of each distinct call, with its default."""
    seen = set()
    for name, work in itertools.chain(*(works(group, tiny).items() for group in groups)):
        for key, (call, count) in calls_in(work).items():
            if key not in seen:
                seen.add(key)
                with launching() as defaults:
                    call()
                yield from ((name, call, count, *each) for each in defaults.items())


def why_wrong(call, wanted):
    try:
        found, again = call.results(), call.results()
    except triton.OutOfResources:
        return "too large"
    except (triton.TritonError, RuntimeError) as error:
        if ON_GPU:
            torch.cuda.synchronize()  # after a bad address this raises, as nothing more can run
        return f"raised {type(error).__name__}"
    for a, b in zip(found, wanted, strict=True):
        worst = (a - b).abs().max() / b.abs().max().clamp(min=1e-20)
        if not (worst <= TOLERANCE and relative_error(a, b) <= TOLERANCE):
            return "wrong"
    return None if all(map(torch.equal, found, again)) else "a race"


def tune(call, knob, changes):
    """The default's time, each sound candidate with its time, and each other with its fault."""
    wanted, times, faults = call.results(), [], []
    for change in changes:
        print(call, knob, _words(change), file=sys.stderr)  # names the one that ends the process
        with launching(knob, change):
            if fault := why_wrong(call, wanted):
                faults.append((change, fault))
            else:
                times.append((change, timing.median_seconds(call)))
    return timing.median_seconds(call), times, faults


def _words(setting):
    return " ".join(f"{key}={value}" for key, value in setting.items())


def _row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compile_share(found, most, index, shares):
    """Processes that each take a share fill Triton's cache, which takes far longer than timing."""
    trials = (
        (call, knob, change)
        for _, call, _, knob, default in found
        for change in candidates(knob, default)[:most]
    )
    for call, knob, change in itertools.islice(trials, index, None, shares):
        with launching(knob, change), suppress(triton.TritonError, RuntimeError):
            call()


def report(found, most):
    print("Times are for one whole call of the operator.\n")
    titles = "work", "call", "calls", "knob", "default", "µs", "best change", "µs", "rejected"
    _row(*titles)
    _row(*["---"] * len(titles))
    for work, call, count, knob, default in found:
        usual, times, faults = tune(call, knob, candidates(knob, default)[:most])
        change, best = min([({}, usual), *times], key=lambda each: each[1])
        rejected = "; ".join(f"{_words(each)}: {fault}" for each, fault in faults)
        cells = _words(default), f"{1e6 * usual:.1f}", _words(change), f"{1e6 * best:.1f}"
        _row(work, call, count, knob, *cells, rejected)


def main():
    groups = ("operators", *TINY)
    parser = argparse.ArgumentParser("python -m benchmarks.tune", description=__doc__)
    add = parser.add_argument
    add("group", nargs="?", choices=groups, help="only this one")
    add("--compile-share", nargs=2, type=int, metavar=("I", "N"), help="only compile, one in N")
    add("--rehearse", action="store_true", help="three tiny trials, for the interpreter")
    options = parser.parse_args()
    if reason := TRITON.why_unavailable(DEVICE):
        sys.exit(f"the triton backend doesn't run here: {reason}")
    TRITON.checks = None  # a kernel that loses to torch's today may win once tuned
    torch.manual_seed(0)
    found = knobs([options.group] if options.group else groups, options.rehearse)
    found, most = (itertools.islice(found, 3), 1) if options.rehearse else (found, None)
    with timing.own_stream():
        if options.compile_share:
            compile_share(found, most, *options.compile_share)
        else:
            report(found, most)


if __name__ == "__main__":
    main()
