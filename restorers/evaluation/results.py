"""The scores of an image, of a dataset, and of several datasets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from restorers.metrics import METRICS


@dataclass(frozen=True)
class Scores:
    """Each metric is also an attribute, as `psnr`, which is None if it was not computed."""

    values: dict[str, float]

    def __getattr__(self, metric: str) -> Any:
        if metric not in METRICS:
            raise AttributeError(f"{type(self).__name__} has no attribute {metric!r}")
        return self.values.get(metric)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields = {
            key: [each.as_dict() for each in value] if isinstance(value, list) else value
            for key, value in vars(self).items()
            if key not in ("values", "balanced")
        }
        name = {"name": fields["name"]} if "name" in fields else {}
        return name | {metric: self.values.get(metric) for metric in METRICS} | fields


def means(scores: Sequence[Scores]) -> dict[str, float]:
    return {metric: fmean(each.values[metric] for each in scores) for metric in scores[0].values}


@dataclass(frozen=True)
class ImageScore(Scores):
    name: str
    tiles: int


@dataclass(frozen=True)
class DatasetScore(Scores):
    """The mean over a dataset's images."""

    name: str
    tiled: int
    images: list[ImageScore]
    parts: list["DatasetScore"]
    """DPDD's indoor and outdoor scenes."""

    @classmethod
    def of(cls, name: str, images: list[ImageScore], parts: Sequence[str] = ()) -> "DatasetScore":
        """`parts` has the part of each image, or "" for none."""
        inner = [
            cls.of(
                f"{name} {part}", [x for x, its in zip(images, parts, strict=True) if its == part]
            )
            for part in sorted(set(parts) - {""})
        ]
        return cls(means(images), name, sum(image.tiles > 1 for image in images), images, inner)


@dataclass(frozen=True)
class Evaluation(Scores):
    """The mean over the datasets."""

    task: str
    scale: int
    protocol: str
    metrics: tuple[str, ...]
    """The ones that a table of this task shows."""
    tiled: int
    """How many images were too large to run whole."""
    sets: list[DatasetScore]
    balanced: bool
    """Whether the table ends with the mean."""

    def save(self, path: Path) -> None:
        """A CSV file with a line for each image."""
        import pandas as pd

        from restorers.spreadsheets import write_csv

        lines = []
        for each in self.sets:
            parts = {x.name: part.name.split()[-1] for part in each.parts for x in part.images}
            lines += [
                {"set": each.name, "part": parts.get(x.name), "image": x.name} | x.as_dict()
                for x in each.images
            ]
        write_csv(path, pd.DataFrame(lines).drop(columns="name").dropna(axis="columns", how="all"))
