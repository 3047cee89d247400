"""All that training writes into a run's folder. Of several processes, the main one alone does."""

import json
import math
import os
import uuid
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from restorers.acceleration import auto_precision
from restorers.files import append, remove_partial_files
from restorers.models.checkpoint import BEST, FINAL, LATEST, read_checkpoint, read_header, save
from restorers.training import tensorboard
from restorers.training.run import LOG, Run

_OWNER = ".owner"


@dataclass
class Position:
    """How far a run has come. Its checkpoint's header holds this."""

    precision: str  # the one that runs, never "auto"
    step: int = 0
    seconds: float = 0.0
    log_bytes: int = 0
    best_psnr: dict[str, float] = field(default_factory=dict)  # by the validation sets' names
    unreported_loss: float | None = None  # while this step's validation and log line are to come


def last_checkpoint(run: Run, device: torch.device) -> tuple[Position, dict[str, Tensor]]:
    """Where the run stands, with the trainer's tensors if it has begun."""
    automatic = run.config.precision == "auto"
    precision = auto_precision(device) if automatic else run.config.precision
    if not (run.folder / LATEST).exists():
        return Position(precision), {}
    header, saved = read_checkpoint(run.folder / LATEST, training=True)
    record = {"precision": precision} | header["training"]
    if automatic and "accelerated" in record:  # 0.2.1 recorded only whether it began on a GPU
        on_any_gpu = precision if device.type == "cuda" else "bfloat16"
        record["precision"] = on_any_gpu if record["accelerated"] else "float32"
    position = Position(**{x.name: record[x.name] for x in fields(Position) if x.name in record})
    if position.precision == "bfloat16" != precision:
        raise ValueError(
            f"{run.folder} began on a GPU, and needs one with bfloat16 to go on; "
            f"--redo {run.label} starts it again here"
        )
    return position, saved


def tidy(run: Run) -> None:
    """Remove what a finished run has no use for. A kill may have come between the two."""
    for name in (LATEST, _OWNER):
        (run.folder / name).unlink(missing_ok=True)
    remove_partial_files(run.folder)


class Store:
    def __init__(self, run: Run, position: Position) -> None:
        self.run, self.folder, self.position = run, run.folder, position
        self._token = uuid.uuid4().hex
        self._writer: Any = None

    def open(self, files: list[str]) -> None:
        """Take the folder over, and drop what was logged after its checkpoint."""
        position = self.position
        (self.folder / _OWNER).write_text(self._token)
        remove_partial_files(self.folder)
        if not position.step:
            self.run.write_record(files)
        if (self.folder / BEST).exists():  # it may be later than the checkpoint
            position.best_psnr = read_header(self.folder / BEST)["training"]["best_psnr"]
        if (log := self.folder / LOG).exists():
            os.truncate(log, min(position.log_bytes, log.stat().st_size))
        if self.run.config.tensorboard:
            first_step = position.step + (position.unreported_loss is None)
            self._writer = tensorboard.open_writer(self.folder, first_step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def log(self, line: dict[str, Any], picture: np.ndarray | None) -> None:
        self._check_owner()
        self.position.log_bytes = append(self.folder / LOG, json.dumps(line).encode() + b"\n")
        if self._writer:
            tensorboard.write(self._writer, line, picture)

    def save_if_best(self, net: nn.Module, sets: str, psnr: float) -> None:
        if psnr > self.position.best_psnr.get(sets, -math.inf):
            self.position.best_psnr = {sets: psnr}
            self.save(net, BEST)

    def save_final(self, net: nn.Module) -> None:
        self.save(net, FINAL)
        tidy(self.run)

    def save(self, net: nn.Module, name: str, tensors: dict[str, Tensor] | None = None) -> None:
        self._check_owner()
        save(net, self.folder / name, training=asdict(self.position), training_tensors=tensors)

    def _check_owner(self) -> None:
        """On some network file systems a lock holds on one machine only. The later run wins."""
        owner = self.folder / _OWNER
        if not owner.exists() or owner.read_text() != self._token:
            raise ValueError(f"{self.folder} was moved, or taken over by another run")
