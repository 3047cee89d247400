"""Checks, tests, times and tunes the project on this machine's GPU, the most valuable part first.

Each stage takes under nine minutes, and needs no network. The same command again goes on from the
first stage that isn't done.
"""

import argparse
import math
import os
import signal
import sys
import tarfile
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from restorers.models import PRESETS

from .stages import FAILED, OVERRAN, Runner, Stage, Step

ROOT = Path(__file__).parents[1]
STAGES = ("doctor", "tests", "ours", "peers", "tuning", "quick-denoising", "gpu-ablation")
TUNED = ("operators", "swinir", "restormer")
SMALL_BENCHMARKS = "(sliding15-forward or swinir-light-forward) and not Flex"
WEIGHTS = (".safetensors", ".pt")


def module(name, *arguments):
    return [sys.executable, "-m", name, *map(str, arguments)]


def repeated(option, values):
    return [x for value in values or () for x in (option, value)]


def lacking(*packages):
    missing = [name for name in packages if find_spec(name) is None]
    return f"it needs {' and '.join(missing)}" if missing else None


class Stages:
    """The stages. A rehearsal runs the same commands on the CPU, on a small part of the work."""

    def __init__(self, options):
        self.options, self.folder, self.rehearsal = options, options.out, options.rehearse
        self.jobs = 2 if self.rehearsal else min(os.cpu_count() or 1, 12)

    def stages(self):
        ablations = self.quick_denoising(), self.gpu_ablation()
        benchmarks = self.benchmarks("ours", 330), self.benchmarks("peers", 420)
        return [self.doctor(), self.tests(), *benchmarks, self.tuning(), *ablations]

    def doctor(self):
        presets = ["swinir-light"] if self.rehearsal else list(PRESETS)
        major, minor = (9, 0) if self.rehearsal else torch.cuda.get_device_capability()
        script = module("tests.attnzoo.compile_without_gpu", "--gpus", 10 * major + minor)
        # The check compiles one kernel at a time, which would take most of its stage.
        script += ["--machine-code", "--subjects", "presets", "--only"]
        compile_all = [[*script, name] for name in presets]
        steps = [Step(compile_all, {"CUDA_VISIBLE_DEVICES": ""}, os.devnull, warm_up_seconds=120)]
        # A report comes only at the end, so a stage that overruns should have finished one.
        halves = presets[: len(presets) // 2], presets[len(presets) // 2 :]
        for number, names in enumerate(filter(None, halves), 1):
            check = module("restorers", "doctor", "--check", *repeated("--preset", names))
            steps.append(Step([check], output=f"doctor-{number}.md"))
        return Stage("doctor", 480, steps)

    def tests(self):
        # Those that only compile have no use for a GPU.
        chosen = ["--ignore", "tests/attnzoo/test_triton_compiles.py"]
        if self.rehearsal:
            chosen = ["tests/attnzoo/test_triton_kernels.py", "-k", "layer_norm or packing"]
        if find_spec("xdist"):
            chosen += ["-n", min(self.jobs, 8), "--dist", "worksteal"]
        options = ["-v", "-ra", "--tb=short", "--continue-on-collection-errors"]
        steps = [Step([module("pytest", "-p", "no:benchmark", *options, *chosen)])]
        # Pytest reports, and saves benchmarks, after a Ctrl-C but not after a SIGTERM.
        return Stage("tests", 510, steps, partial(lacking, "pytest"), signal.SIGINT)

    def benchmarks(self, side, seconds):
        def pytest(marks, *options):
            small = ["-k", SMALL_BENCHMARKS] * self.rehearsal
            marks = f"targets and {side}{marks}"
            return [module("pytest", "benchmarks", "-q", "-ra", "-m", marks, *small, *options)]

        warm_up = pytest("", "--benchmark-disable", "-n", self.jobs)
        steps = [Step(warm_up, warm_up_seconds=seconds / 2.5)] if find_spec("xdist") else []
        for section in ("operators", "models"):  # apart, since a fault on the GPU ends a process
            saved = ["--benchmark-json", self.folder / f"{side}-{section}.json"]
            steps.append(Step(pytest(f" and {section}", "--benchmark-only", *saved)))
        needs = partial(lacking, "pytest", "pytest_benchmark")
        return Stage(side, seconds, steps, needs, signal.SIGINT)

    def tuning(self):
        tune = partial(module, "benchmarks.tune", *["--rehearse"] * self.rehearsal)
        environment = {"TRITON_INTERPRET": "1"} if self.rehearsal else None
        shares = [tune("--compile-share", index, self.jobs) for index in range(self.jobs)]
        steps = [Step(shares, environment, warm_up_seconds=150)]
        steps += [Step([tune(name)], environment, f"tuning-{name}.md") for name in TUNED]
        return Stage("tuning", 420, steps, partial(lacking, "triton", "pytest"))

    def quick_denoising(self):
        return self._ablation("quick-denoising", [])

    def gpu_ablation(self):
        data, test_data = self.options.data, self.options.test_data
        if self.rehearsal:
            data, test_data = data or ["photos-train"], test_data or ["photos-test"]
        arguments = repeated("--data", data) + repeated("--test-data", test_data)

        def why_not():
            from restorers.configs.fields import listed
            from restorers.configs.reading import read_values
            from restorers.data.datasets import find_datasets

            recipe = read_values("gpu-ablation")[1]
            try:
                find_datasets(data or listed(recipe["data"]), "train")
                find_datasets(test_data or listed(recipe["test_data"]))
            except ValueError as error:
                return f"{error}; or name other datasets with --data and --test-data"

        return self._ablation("gpu-ablation", arguments)._replace(why_not=why_not)

    def _ablation(self, recipe, arguments):
        if self.rehearsal:
            tiny = ["steps=4", "warmup_steps=1", "patch_size=16", "batch_size=2", "latency_size=16"]
            tiny += ["model.dim=16", "model.depths=[1]", "diagnostics=false"]
            arguments = [*arguments, "--seeds", "0", *repeated("--set", tiny)]
        command = module("restorers", "ablate", recipe, "--out", self.folder / recipe, *arguments)
        return Stage(recipe, 510, [Step([command])], resumes=True)


def speed_tables(folder):
    from . import results, tables

    with TemporaryDirectory() as merged:
        for path in [*folder.glob("ours-*.json"), *folder.glob("peers-*.json")]:
            with suppress(ValueError, IndexError):  # a run that was killed, or timed nothing
                results.merge(results.read_run(path), Path(merged))
        measured = [rows for rows in results.kept(Path(merged)) if not rows.separate.all()]
    parts = [(rows.device[0], tables.targets(rows), tables.not_run(rows)) for rows in measured]
    return [part for each in parts for part in each if part]


def summary(folder, title, records):
    lines = ["| stage | outcome | seconds | note |", "| --- | --- | --- | --- |"]
    for name in STAGES:
        cells = records[name].values() if name in records else ("not run", "", "")
        lines.append(f"| {name} | {' | '.join(map(str, cells))} |")
    parts = [f"# {title}", "\n".join(lines)]
    if speed := speed_tables(folder):
        parts += ["## Speed", *speed]
    for name, record in records.items():
        log = folder / f"{name}.log"
        if log.exists() and (name == "tests" or record["outcome"] in (FAILED, OVERRAN)):
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-40:])
            parts += [f"## The end of {log.name}", f"```\n{tail}\n```"]
    for pattern in ("doctor*.md", "tuning-*.md", "*-ablation/results.md"):
        for path in sorted(folder.glob(pattern)):
            parts += [f"## {path.relative_to(folder)}", path.read_text(errors="replace").strip()]
    return "\n\n".join(parts) + "\n"


def save(folder, packed, title, records):
    """Writes the summary, and puts it in `packed` beside an archive of all but the weights."""
    text = summary(folder, title, records)
    (folder / "summary.md").write_text(text, encoding="utf-8")
    if packed:
        packed.mkdir(parents=True, exist_ok=True)
        (packed / "summary.md").write_text(text, encoding="utf-8")
        with tarfile.open(packed / "results.partial", "w:gz") as archive:
            archive.add(folder, ".", filter=lambda x: None if x.name.endswith(WEIGHTS) else x)
        (packed / "results.partial").replace(packed / "results.tar.gz")


def read_options():
    def path(text):
        return Path(text).resolve()

    def dataset(text):
        return str(path(text)) if os.path.exists(text) else text

    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"run only these, of {', '.join(STAGES)}")
    add("--out", type=path, metavar="FOLDER", help="for all results (default: runs/gpu-check)")
    add("--pack", type=path, metavar="FOLDER", help="for summary.md and results.tar.gz alone")
    add("--minutes", type=float, default=math.inf, help="end within this time")
    add("--data", type=dataset, action="append", help="what gpu-ablation trains on")
    add("--test-data", type=dataset, action="append", help="what gpu-ablation is scored on")
    add("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    options = parser.parse_args()
    options.out = options.out or ROOT / "runs" / f"gpu-check{'-rehearsal' * options.rehearse}"
    for name in set(options.stages).difference(STAGES):
        sys.exit(f"unknown stage {name!r}: choose from {', '.join(STAGES)}")
    if not options.minutes >= 1:
        sys.exit("--minutes must be at least 1")
    if options.pack and options.pack.is_relative_to(options.out):
        sys.exit("--pack must lie outside --out")
    return options


def main():
    options = read_options()
    os.chdir(ROOT)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that the stage is stopped and saved
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit("torch sees no GPU here: use --rehearse to try the stages on the CPU")
    mark = options.out / "rehearsal"
    if (options.out / "stages.json").exists() and mark.exists() != options.rehearse:
        sys.exit(f"a rehearsal and a real run can't share {options.out}: choose another --out")
    device = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    title = f"{device}, with torch {torch.__version__}"
    runner = Runner(options.out, partial(save, options.out, options.pack, title))
    if options.rehearse:
        mark.touch()
    stages = Stages(options).stages()
    stages = [stage for stage in stages if stage.name in (options.stages or STAGES)]
    try:
        runner.run(stages, 60 * options.minutes, named=bool(options.stages))
    except KeyboardInterrupt:
        sys.exit(130)
    save(options.out, options.pack, title, runner.records)
    print((options.out / "summary.md").read_text(encoding="utf-8"))
    sys.exit(any(runner.outcome(stage) in (FAILED, OVERRAN) for stage in stages))


if __name__ == "__main__":
    main()
