"""Scores, crops and diagnostics of a study's models, each measured once."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from attnzoo import info
from attnzoo.blocks import OverlappingAttention
from attnzoo.symmetry import SYMMETRIES, declared
from restorers.ablation.crops import Comparisons, Crop, most_detailed, shown_images
from restorers.ablation.result_cache import ResultCache
from restorers.devices import Device
from restorers.diagnostics import equivariance_errors, srga_scores
from restorers.diagnostics.ntk import Fresh, mean_ntk_condition
from restorers.diagnostics.probe import Probe
from restorers.evaluation.cases import Case
from restorers.evaluation.results import DatasetScore
from restorers.evaluation.scoring import score
from restorers.models.checkpoint import FINAL, load
from restorers.models.opening import open_model
from restorers.restoring.inference import Inference
from restorers.tasks.base import Degradation
from restorers.terminal import note
from restorers.training.data_module import DataModule
from restorers.training.process_group import ProcessGroup
from restorers.training.run import Run
from restorers.user_blocks import failure_in_user_code

Place = tuple[str, int]  # a dataset's name, and an image's place in it

BEST_PSNR = 100.0
"""What an exact image scores. Its infinity would make every mean and gain meaningless."""


@dataclass(frozen=True)
class Measured:
    label: str
    seed: int | None
    sets: dict[str, dict[str, Any]]
    crops: dict[Place, str]
    diagnostics: dict[str, float] = field(default_factory=dict)
    undiagnosed: str = ""

    @property
    def psnr(self) -> float:
        return fmean(scores["means"]["psnr"] for scores in self.sets.values())

    @property
    def exact(self) -> list[str]:
        """The names of the images that it restored without any error."""
        return [name for scores in self.sets.values() for name in scores["exact"]]

    def records(self) -> Iterator[dict[str, Any]]:
        """A line for each dataset, and for each of its parts, such as DPDD's indoor scenes."""
        for name, scores in self.sets.items():
            line = {"attention": self.label, "seed": self.seed, "test_set": name}
            yield line | scores["means"] | {"tiled": scores["tiled"], "is_part": False}
            for part, means in scores["parts"].items():
                yield line | means | {"test_set": f"{name} {part}", "tiled": 0, "is_part": True}


class Evaluator:
    """Held-out images, and the digests by which results on them are cached."""

    def __init__(
        self, data: DataModule, sets: Mapping[str, Sequence[Case]], group: ProcessGroup
    ) -> None:
        self.data, self.scale, self.device = data, data.task.scale, group.device
        self.blank: list[str] = []
        """Images of one colour are left out: a level of rounding moves their PSNR by tens of dB."""
        self.sets: dict[str, list[Case]] = {}
        self._digests: dict[str, list[str]] = {}
        self.images: set[str] = set()
        """The digests of the ground truth."""
        for name, cases in sets.items():
            for case, seen in zip(cases, group.map(_Seen.of, cases), strict=True):
                if seen.blank:
                    self.blank += [seen.name] * (seen.name not in self.blank)
                    continue
                self.sets.setdefault(name, []).append(case)
                self._digests.setdefault(name, []).append(seen.pair)
                self.images.add(seen.ground_truth)
            if name not in self.sets:
                raise ValueError(f"every image of {name} is blank, so it can't rank models")

    @property
    def protocol(self) -> str:
        return str(next(iter(self.sets.values()))[0].protocol)

    def untrained(self, folder: Path) -> Measured:
        """What the input scores with no model: its bicubic enlargement, or itself."""
        name = self.data.baseline_name
        results = ResultCache(folder / f".{name}", name)
        return self._measure(name, None, results, lambda: self.data.baseline, with_crops=True)

    def trained(self, run: Run, with_crops: bool, diagnostics: Collection[str]) -> Measured:
        with (run.folder / FINAL).open("rb") as weights:
            results = ResultCache(run.folder, hashlib.file_digest(weights, "sha256").hexdigest())
        net = cache(lambda: load(run.folder / FINAL).to(self.device))
        measured = self._measure(run.label, run.config.seed, results, net, with_crops)
        if not diagnostics:
            return measured
        try:
            found = results.get_or_compute(
                "diagnostics",
                [run.config.task_identity(), sorted(diagnostics)],
                lambda: table_columns(
                    net(), run.build, self.device, self.data.degrade, diagnostics
                ),
            )
        except Exception as error:  # whatever a user's block raises, the scores still stand
            cause = failure_in_user_code(error) or f"{type(error).__name__}: {error}"
            return replace(measured, undiagnosed=" ".join(cause.split()))
        return replace(measured, diagnostics=found)

    def comparisons(self, models: list[Measured]) -> Comparisons:
        """`models` begins with the untrained one, whose crop may be the input over again."""
        for name, index in shown_images(self.sets):
            pair = self.sets[name][index].read()
            square = most_detailed(pair.ground_truth, self.scale)
            untrained, *trained = (
                Crop(each.label, each.crops[name, index], each.sets[name]["image_psnr"][index])
                for each in models
            )
            given = Crop("input", square.cut(pair.degraded))
            same = given.png == untrained.png
            first = [replace(given, psnr=untrained.psnr)] if same else [given, untrained]
            truth = Crop("ground truth", square.cut(pair.ground_truth, self.scale))
            yield f"{name}: {pair.name}", [*first, *trained, truth]

    def _measure(
        self,
        label: str,
        seed: int | None,
        results: ResultCache,
        net: Callable[[], nn.Module],
        with_crops: bool,
    ) -> Measured:
        sets = {
            name: results.get_or_compute("scores", digests, partial(self._score, net, name))
            for name, digests in self._digests.items()
        }
        crops = {
            (name, index): results.get_or_compute(
                "crop", self._digests[name][index], partial(self._crop, net, name, index)
            )["png"]
            for name, index in (shown_images(self.sets) if with_crops else ())
        }
        return Measured(label, seed, sets, crops)

    def _score(self, net: Callable[[], nn.Module], name: str) -> dict[str, Any]:
        def capped(score_image: Callable[[Case], Any], cases: Any) -> Iterator[Any]:
            for image in map(score_image, cases):
                yield replace(image, values=image.values | {"psnr": min(image.psnr, BEST_PSNR)})

        evaluation = score(net(), {name: self.sets[name]}, self.device, capped)
        (scores,) = evaluation.sets

        def means(of: DatasetScore) -> dict[str, float]:
            return {key: of.values[key] for key in ("psnr", "ssim", *evaluation.metrics)}

        return {
            "means": means(scores),
            "parts": {part.name.removeprefix(f"{name} "): means(part) for part in scores.parts},
            "image_psnr": [image.psnr for image in scores.images],
            "exact": [image.name for image in scores.images if image.psnr == BEST_PSNR],
            "tiled": scores.tiled,
        }

    def _crop(self, net: Callable[[], nn.Module], name: str, index: int) -> dict[str, Any]:
        """Cut from the whole image's output, since a block may see all of its input."""
        pair = self.sets[name][index].read()
        output = Inference(open_model(net()), self.device)(pair.degraded)
        png = most_detailed(pair.ground_truth, self.scale).cut(output.pixels, self.scale)
        return {"png": png, "tiled": output.tiles > 1}


def table_columns(
    trained: nn.Module,
    fresh: Fresh,
    device: Device,
    degrade: Degradation | None = None,
    wanted: Collection[str] = ("equivariance", "ntk", "srga"),
) -> dict[str, float]:
    """The diagnostics, on the inputs that the model was trained on. Lower is better in each."""
    probe = Probe(trained, device)
    found: dict[str, float] = {}
    if "equivariance" in wanted:
        errors = equivariance_errors(probe, degrade=degrade)
        found |= {f"{kind}_error": error.of_change for kind, error in errors.items()}
    if "ntk" in wanted:
        found["ntk"] = mean_ntk_condition(probe, fresh)
    if "srga" in wanted:
        found["srga"] = fmean(srga_scores(probe, degrade=degrade).values())
    return found


def declarations(net: Any) -> dict[str, str]:
    """What a restorer's blocks say of themselves. A symmetry counts if every layer has it."""
    specs: list[Mapping[str, Any]] = net.config["attention"]
    try:
        each = [declared(block) for block in net.blocks()]
        # A host's other layers, such as DAT's gates, declare nothing.
        shared = frozenset.intersection(*each) if net.layers() else frozenset()
    except ValueError as error:  # to mend the file would be to train the row again
        note(f"No symmetries are listed for {specs[0]['name']}: {error}")
        shared = frozenset()
    lists = {
        "window_size": (spec.get("window_size") for spec in specs),
        "symmetries": (name for name in SYMMETRIES if name in shared),
        "complexity": (info(spec["name"]).complexity for spec in specs),
    }
    return {
        key: ", ".join(dict.fromkeys(str(x) for x in items if x)) for key, items in lists.items()
    }


def patch_needed(net: Any, patch_size: int) -> int | None:
    """A larger size, if no window of a block with a halo had neighbours on every side."""
    windows = [
        x.attn.window_size * 2**x.level
        for x in net.layers()
        if isinstance(x.attn, OverlappingAttention) and x.attn.halo
    ]
    return 3 * max(windows) if windows and patch_size <= 2 * max(windows) else None


class _Seen(NamedTuple):
    name: str
    pair: str
    ground_truth: str
    blank: bool

    @classmethod
    def of(cls, case: Case) -> "_Seen":
        pair = case.read()
        truth, scoring = _digest(pair.ground_truth), repr((case.protocol, case.part))
        blank = bool((pair.ground_truth == pair.ground_truth[0, 0]).all())
        return cls(pair.name, _digest(pair.degraded, scoring + truth), truth, blank)


def _digest(image: np.ndarray, beside: str = "") -> str:
    digest = hashlib.sha256(f"{beside}{image.shape}{image.dtype}".encode())
    digest.update(np.ascontiguousarray(image).data)
    return digest.hexdigest()
