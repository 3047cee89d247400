"""`attnzoo doctor --check`: every kernel and CUDA graph that the presets need, checked afresh."""

import multiprocessing
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

import attnzoo
from attnzoo.dispatch import BACKENDS, verdicts
from attnzoo.dispatch.settings import backends_for
from attnzoo.suggest import unknown
from restorers import cuda_graphs
from restorers.acceleration import graph_status, optimize
from restorers.cuda_graphs import EAGER_CALLS, GraphStatus
from restorers.devices import device_name, true_float32, versions
from restorers.evaluation.cost import median_seconds
from restorers.models import PRESETS, build
from restorers.terminal import note
from restorers.training.step import TrainingStep

Row = dict[str, Any]
SIDE = 64


class Checkup(NamedTuple):
    """Each row has a `fault`, which is None if all is well."""

    machine: dict[str, str]
    kernels: list[Row]
    graphs: list[Row]
    earlier_faults: list[str]

    @property
    def faults(self) -> int:
        return sum(row["fault"] is not None for row in (*self.kernels, *self.graphs))

    def markdown(self) -> str:
        parts = [
            f"## attnzoo doctor --check: {self.faults} fault{'s' * (self.faults != 1)}",
            "\n".join(f"- {key}: {value}" for key, value in self.machine.items()),
            "### Kernels",
            "Errors are relative to the portable path in float64, and times are in ms.",
            _table(self.kernels) or "None of our kernels runs here.",
            "### CUDA graphs",
            _table(self.graphs) or "There are none without a GPU.",
        ]
        if self.earlier_faults:
            parts += ["### Before this check", "\n".join(f"- {x}" for x in self.earlier_faults)]
        return "\n\n".join(parts)


def check_device(device: torch.device, presets: Sequence[str] | None = None) -> Checkup:
    """Forgets the stored verdicts, and runs the presets in another process, which may crash."""
    for name in presets or ():
        if name not in PRESETS:
            raise unknown("preset", name, PRESETS)
    earlier = [f"`{row['kernel']}` {row['fault']}" for row in _kernels(device) if row["fault"]]
    verdicts.forget_verdicts(device)
    graphs, waiting = [], list(presets or PRESETS)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                while waiting:
                    note(f"Checking {waiting[0]}")
                    graphs += process.submit(_run_preset, waiting[0], device).result()
                    del waiting[0]
            except Exception as error:
                process.shutdown()
                if not verdicts.confine_crash(device):
                    graphs.append({"work": waiting.pop(0), "fault": repr(error)})
    return Checkup(_machine(device), list(_kernels(device)), graphs, earlier)


def _machine(device: torch.device) -> dict[str, str]:
    facts = {**versions(), "system": platform.platform(), "device": device_name(device)}
    status = attnzoo.backend_status(device)
    for name in backends_for(device):
        checks = BACKENDS[name].checks
        runs = checks.environment(device) if checks and not status[name] else "runs"
        facts[f"{name} backend"] = status[name] or runs
    return facts


def _kernels(device: torch.device) -> Iterator[Row]:
    for backend, found in verdicts.stored_verdicts(device).items():
        for verdict in found:
            row = {"backend": backend, **verdict._asdict()}
            slower, _ = row.pop("slower"), row.pop("final")
            yield row | {"used": not (verdict.fault or slower)}


def _run_preset(name: str, device: torch.device) -> list[Row]:
    """Scores, restores and trains with as few layers as have all of the preset's kernels."""
    verdicts.time_every_kernel = True
    warnings.simplefilter("ignore")  # the report has it all
    depths: dict[str, Any] = {"depths": (2,)}
    if "refinement_depth" in (options := PRESETS[name].options):
        depths = {"depths": (1,) * len(options["depths"]), "refinement_depth": 1}
    net = build(name, **depths).to(device)
    batch = max(torch.get_num_threads() // 2, 2) if device.type == "cpu" else 4
    image = torch.rand(batch, net.in_channels, SIDE, SIDE, device=device)
    with torch.no_grad(), true_float32(device):
        ground_truth = net(image).clamp(0, 1)

    def inference(graphs: bool) -> tuple[Callable[[], object], Callable[[], GraphStatus]]:
        model = optimize(build(name, **depths).to(device).eval(), cuda_graphs=graphs)
        return partial(torch.no_grad()(model.forward), image), partial(graph_status, model)

    def training(graphs: bool) -> tuple[Callable[[], object], Callable[[], GraphStatus]]:
        step = TrainingStep(build(name, **depths).to(device), cuda_graphs=graphs)
        return partial(step, image, ground_truth, 1e-4), lambda: step.graph_status

    rows = []
    for work in (inference, training):
        eager, _ = work(False)
        eager()
        if cuda_graphs.Cuda.holds(image):
            graphed, status = work(True)
            for _ in range(EAGER_CALLS + 1):
                graphed()
            row = {"work": f"{name}, {work.__name__}", "fault": status().eager_reason}
            ms, eager_ms = (1e3 * median_seconds(call, device) for call in (graphed, eager))
            rows.append(row | {"error": status().replay_error, "ms": ms, "eager_ms": eager_ms})
    return rows


def _table(rows: list[Row]) -> str:
    def cell(key: str, value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float):
            return f"{value:.1e}" if "error" in key else f"{value:.3g}"
        return "" if value is None else "`" + value.replace("`", "'").replace("|", "/") + "`"

    cells = [{key.replace("_", " "): cell(key, x) for key, x in row.items()} for row in rows]
    return tabulate(cells, "keys", "pipe", disable_numparse=True) if rows else ""
