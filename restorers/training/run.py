"""A run's folder, and the identity that says whether it may be resumed or reused."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

import attnzoo
from restorers.configs.fields import Names
from restorers.devices import versions
from restorers.files import exclusive, write_atomically
from restorers.models import build
from restorers.models.checkpoint import BEST, FINAL, LATEST, check_format
from restorers.models.initialising import with_weights_of
from restorers.models.presets import backbone_defaults
from restorers.terminal import note
from restorers.training.config import Optimisation, TrainConfig
from restorers.training.initial import InitialWeights
from restorers.user_blocks import failure_in_user_code, options_with_blocks_loaded, source_digests

FORMAT = 1
RECORD, LOG = "run.json", "log.jsonl"


class Run:
    """One model with one seed, in `out/<label>/seed-<n>`. Making one builds the model once.

    `paired_with` has the options of a model of nearly the same shape, whose initial weights this
    one takes where they fit. A wider layer would otherwise shift every later draw.
    """

    def __init__(
        self,
        config: TrainConfig,
        out: Path,
        blocks: Names = None,
        paired_with: Mapping[str, Any] | None = None,
    ) -> None:
        self.config = config
        self._paired_with = paired_with and options_with_blocks_loaded(paired_with)
        self._options = options_with_blocks_loaded(config.model)
        self.init = InitialWeights(config.init, self._options, blocks) if config.init else None
        self.label = config.label or str(self.init.preset if self.init else config.model["preset"])
        self.folder = out / self.label / f"seed-{config.seed}"
        with torch.random.fork_rng(devices=[]):
            net = self.build()
        self.scale: int = net.scale
        self.in_channels: int = net.in_channels
        self.model_config: dict[str, Any] = net.config
        self.user_blocks = source_digests(self.model_config)

    def __str__(self) -> str:
        return f"{self.label}, seed {self.config.seed}"

    @property
    def finished(self) -> bool:
        return (self.folder / FINAL).exists()

    @property
    def orphaned(self) -> bool:
        """Whether its best weights are all that is left of a run."""
        there = [name for name in (BEST, LATEST, FINAL) if (self.folder / name).exists()]
        return there == [BEST]

    def build(self, seed: int | None = None) -> Any:
        """The model with the initial weights of a seed, by default the run's."""
        torch.manual_seed(self.config.seed if seed is None else seed)
        try:
            if self._paired_with:
                return with_weights_of(build(**self._paired_with), build(**self._options))
            return self.init.build() if self.init else build(**self._options)
        except Exception as error:
            raise ValueError(f"{self.label}: {failure_in_user_code(error) or error}") from error

    def identity(self, files: list[str]) -> dict[str, Any]:
        settings = self.config.model_dump(include={*Optimisation.model_fields, "seed"})
        identity = {"blocks": self.user_blocks, **settings, "model": self.model_config}
        init = self.init.digest if self.init else None
        return json.loads(
            json.dumps(
                {**identity, "task": self.config.task_identity(), "init": init, "data": files}
            )
        )

    def check(self, files: list[str]) -> None:
        """Refuse a folder whose weights came from anything else."""
        if not (self.finished or (self.folder / LATEST).exists()):
            return
        file = self.folder / RECORD
        try:
            record = json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError):
            changes = [f"its {RECORD} is missing or damaged"]
        else:
            check_format(record, FORMAT, file)
            changes = list(_changes(record["identity"], self.identity(files)))
        if changes:
            more = "; and more" if len(changes) > 3 else ""
            raise ValueError(
                f"{self.folder} holds a different run ({'; '.join(changes[:3])}{more}). "
                f"Choose another --out, or pass --redo {self.label} to train it again and keep "
                "the old one"
            )

    def check_agreement(self, identities: Sequence[dict[str, Any]]) -> None:
        """Refuse processes that would train one model on different configs or images."""
        for rank, identity in enumerate(identities):
            for change in _changes(identities[0], identity):
                raise ValueError(f"process {rank} has another run than process 0 ({change})")

    def write_record(self, files: list[str]) -> None:
        record = {
            "format": FORMAT,
            "config": self.config.model_dump(mode="json"),
            "versions": versions(),
            "identity": self.identity(files),
        }
        write_atomically(self.folder / RECORD, json.dumps(record, indent=1))

    def retire(self) -> None:
        """Move what is in the folder aside, so that the run starts again."""
        if not self.folder.exists():
            return
        with exclusive(self.folder):  # refuses a run that is still training
            places = (self.folder.with_name(f"old-{n}-{self.folder.name}") for n in count(1))
            place = next(place for place in places if not place.exists())
        self.folder.rename(place)
        note(f"{self}: the old run is kept in {place}")


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    # A key that an earlier version did not have takes its default.
    old = Optimisation.model_validate({"steps": 1}).model_dump(mode="json") | {"task": {}} | old
    for name, digest in new["blocks"].items():
        if old["blocks"].get(name, digest) != digest:
            yield f"the code of {name} was edited"
    used = ({layer["name"] for layer in each["model"].get("attention", ())} for each in (old, new))
    for name in sorted(set.intersection(*used) & (old["blocks"].keys() ^ new["blocks"].keys())):
        yield f"{name} was {'your own block' if name in old['blocks'] else 'ours'}, and now is not"
    if old.get("init") != new["init"]:
        yield "it began from other weights: `init` differs"
    if old["model"]["preset"] == (preset := new["model"]["preset"]):
        layers = [_with_defaults(layer, new) for layer in old["model"]["attention"]]
        old = old | {"model": backbone_defaults(preset) | old["model"] | {"attention": layers}}
    if old["data"] != new["data"]:
        yield _data_change(old["data"], new["data"])
    # The same change in every layer is said once.
    settings = (
        {k: v for k, v in each.items() if k not in ("blocks", "init", "data")}
        for each in (old, new)
    )
    yield from dict.fromkeys(_differences("", *settings))


def _with_defaults(layer: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """One of our blocks, with the options that it has gained since it was recorded."""
    name = layer["name"]
    if name in new["blocks"] or all(name != other["name"] for other in new["model"]["attention"]):
        return layer
    return json.loads(json.dumps(attnzoo.info(name).options)) | layer


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        other_block = old.get("name") != new.get("name")
        for name in ["name"] if other_block else {**old, **new}:
            yield from _differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif key == "model.attention" and len(old) != len(new):
        yield f"the number of layers was {len(old)}, now {len(new)}"
    elif key == "model.attention":
        for layers in zip(old, new, strict=True):
            yield from _differences(key, *layers)
    else:
        yield f"{key} was {json.dumps(old)}, now {json.dumps(new)}"


def _data_change(old: list[str], new: list[str]) -> str:
    added, removed = (
        sorted(entry.rpartition(":")[0] for entry in set(these) - set(those))
        for these, those in ((new, old), (old, new))
    )
    edited = sorted(set(added) & set(removed))
    for verb, names in (("changed", edited), ("added", added), ("removed", removed)):
        if names:
            return f"training data: {len(names)} {verb}, such as {names[0]}"
    return "training data: the order changed"
