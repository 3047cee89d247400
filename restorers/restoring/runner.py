"""`restorers.restore`: every image that can be done is done, and the others are named."""

import errno
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import nn

from attnzoo.devices import is_out_of_memory
from restorers.acceleration import optimize, release
from restorers.configs.fields import Names, Source
from restorers.data.images import Photo, read_photo
from restorers.data.writing import check_writable, holds_16_bits, write_photo
from restorers.devices import Device, free_memory, pick_device
from restorers.models.baselines import BICUBIC
from restorers.models.ensemble import SelfEnsemble
from restorers.models.opening import open_model
from restorers.restoring.inference import Inference
from restorers.restoring.photos import restore_photo, side_by_side
from restorers.restoring.planning import FileJob, plan_files, with_right_views
from restorers.restoring.resizing import Size
from restorers.shipped import default_model
from restorers.tasks.base import DUAL_CHANNELS
from restorers.terminal import note, progress_bars, report_progress

TILE = 768
TILE_BYTES = 1.5e9  # fixed, so that a CPU with memory to spare always cuts an image the same way
_SMALLEST_TILE = 16
_COPIES = 5  # of the result, roughly, while it is encoded
_RESIZING_BYTES = 16  # for each pixel: four planes of floats
_LARGEST_SCALE = 1_000_000


@dataclass(frozen=True)
class Restored:
    input: Path
    output: Path
    width: int
    height: int
    tiles: int
    comparison: Path | None


@dataclass(frozen=True)
class Restoration:
    restored: list[Restored] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)


class IncompleteRestoration(ValueError):
    """Raised once the other images are written. `result` lists both kinds."""

    def __init__(self, result: Restoration) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        first, *others = self.result.failed.values()
        return f"{first}; and {len(others)} more could not be restored" if others else first


def restore(
    inputs: Source | Sequence[Source],
    output: Source,
    model: nn.Module | Source | None = None,
    *,
    right: Source | None = None,
    self_ensemble: bool = False,
    format: str | None = None,
    compare: bool = False,
    overwrite: bool = False,
    skip_existing: bool = False,
    tile: int | None = None,
    overlap: int | None = None,
    float32: bool = False,
    scale: float | None = None,
    blocks: Names = None,
    device: Device = None,
) -> Restoration:
    """Restore image files of any size. One that fails doesn't stop the others.

    Args:
        inputs: Files or folders. For a dual-pixel model, the left views.
        output: A folder, or a file for one image.
        model, self_ensemble, blocks: As for `evaluate`. A module is left unchanged. By default a
            small shipped model enlarges by `scale`, 2 or 4.
        scale: How many times larger the result is. If the model has another, its result is resized.
        right: The right views, for a dual-pixel model.
        format: Such as "png". By default each input's own.
        compare: Whether to write a before-and-after picture too.
        overwrite, skip_existing: What to do where a result exists; with neither, it is an error.
        tile, overlap: A tile's longest side, and the pixels that neighbours share.
        float32: Whether to do without bfloat16 on a GPU.
        device: As for `train`.
    """
    _check_options(tile, overlap, scale, overwrite, skip_existing)
    sources = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    jobs, result = plan_files(sources, output, format, compare), Restoration()
    if right is not None:
        jobs = with_right_views(jobs, sources, right)
    if skip_existing:
        result.skipped.extend(job.source for job in jobs if os.path.exists(job.target))
        jobs = [job for job in jobs if not os.path.exists(job.target)]
    existing = [path for job in jobs for path in job.outputs if os.path.lexists(path)]
    if existing and not overwrite:
        remedy = "remove it" if skip_existing else "pass --overwrite or --skip-existing"
        raise ValueError(f"{existing[0]} exists already: {remedy}")

    whole = None if scale is None else math.ceil(scale)
    if model is None:
        model = default_model(whole)
        note(f"Using {model}, a small model that ships with attnzoo; --model chooses another")
    is_bicubic = isinstance(model, str) and model.lower() == BICUBIC
    opened = open_model(model, whole if is_bicubic else None, blocks, default_scale=whole)
    scale = scale or opened.scale
    if scale != opened.scale and not is_bicubic:
        note(f"The model's scale is {opened.scale}, so its result is resized to {scale:g}")
    _check_channels(opened.in_channels or 3, two_views=right is not None)
    device = pick_device(device)
    net = opened.to(device, copy=isinstance(model, nn.Module)).net.eval()
    net = optimize(SelfEnsemble(net) if self_ensemble else net)
    budget = float("inf") if tile else TILE_BYTES
    inference = Inference(replace(opened, net=net), device, tile or TILE, overlap, budget)
    _restore_all(jobs, inference, scale, float32, result)
    release(net)
    if result.failed:
        raise IncompleteRestoration(result)
    return result


def _check_options(
    tile: int | None, overlap: int | None, scale: float | None, overwrite: bool, skip: bool
) -> None:
    if scale is not None and not 0 < scale <= _LARGEST_SCALE:
        raise ValueError(f"the scale must be above 0 and at most {_LARGEST_SCALE:,}, not {scale:g}")
    if tile is not None and tile < _SMALLEST_TILE:
        raise ValueError(f"a tile needs at least {_SMALLEST_TILE} pixels a side, not {tile}")
    if overlap is not None and not 0 <= overlap <= (tile or TILE) // 2:
        raise ValueError(f"the overlap must be from 0 to half of the tile, not {overlap}")
    if overwrite and skip:
        raise ValueError("pass --overwrite or --skip-existing, not both")


def _check_channels(channels: int, two_views: bool) -> None:
    dual = channels == DUAL_CHANNELS
    if two_views and not dual:
        raise ValueError(
            f"--right is for a model of {DUAL_CHANNELS} channels, but this one takes {channels}"
        )
    if not two_views and channels not in (1, 3):
        advice = ": pass the right views of a dual-pixel camera as --right" if dual else ""
        raise ValueError(f"images have 1 or 3 channels, but the model takes {channels}{advice}")


def _restore_all(
    jobs: list[FileJob], inference: Inference, scale: float, exact: bool, result: Restoration
) -> None:
    with progress_bars() as bars:
        images, tiles = bars.add_task("images", total=len(jobs)), bars.add_task("tiles", total=1)

        def progress(done: int, total: int) -> None:
            if done == 0:
                bars.reset(tiles, total=total)
            bars.update(tiles, completed=done)

        for job in jobs:
            try:
                result.restored.append(_restore_file(job, inference, scale, exact, progress))
                report_progress(f"Wrote {job.target}")
            except (ValueError, OSError, FloatingPointError, MemoryError, RuntimeError) as error:
                if (why := _failure(job, error)) is None:
                    raise
                result.failed[job.source] = why
                if len(jobs) > 1:
                    note(f"Not restored: {why}")
            bars.advance(images)


def _failure(job: FileJob, error: Exception) -> str | None:
    """What went wrong with this image, or None if the others would fare no better."""
    if is_out_of_memory(error):
        return f"{job.source}: out of memory"
    if isinstance(error, OSError):
        disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return None if disk_full else f"{error.filename or job.source}: {error.strerror or error}"
    if isinstance(error, RuntimeError):
        return None
    return str(error) if str(error).startswith(str(job.source)) else f"{job.source}: {error}"


def _restore_file(
    job: FileJob,
    inference: Inference,
    scale: float,
    exact: bool,
    progress: Callable[[int, int], object],
) -> Restored:
    before = read_photo(job.source)
    size = tuple(max(1, math.floor(side * scale + 0.5)) for side in before.pixels.shape[:2])
    _check_room(job, before, inference.model.scale, size)
    if before.animated:
        note(f"{job.source} has several frames or pages; only the first is restored")
    if before.pixels.dtype == np.uint16 and not holds_16_bits(job.target):
        note(f"{job.source} has 16 bits, but {job.target} can hold only 8")
    right = read_photo(job.right) if job.right else None
    after, tiles = restore_photo(inference, before, right, size, exact, progress)
    write_photo(job.target, after)
    if job.comparison:
        write_photo(job.comparison, side_by_side(before, after))
    height, width = after.pixels.shape[:2]
    return Restored(job.source, job.target, width, height, tiles, job.comparison)


def _check_room(job: FileJob, photo: Photo, model_scale: int, size: Size) -> None:
    """Before the model runs, so that hours of work are not lost at the last step."""
    height, width, channels = photo.pixels.shape
    restored, final = height * width * model_scale**2, math.prod(size)
    depth = (channels + (photo.alpha is not None)) * photo.pixels.itemsize
    needed, free = _COPIES * depth * final * (2 if photo.floating else 1), free_memory()
    if restored != final or photo.is_transparent:
        needed = max(needed, (2 * depth + _RESIZING_BYTES) * max(restored, final))
    if needed > free:
        raise ValueError(
            f"its result needs about {needed / 1e9:.2g} GB of memory, and {free / 1e9:.2g} are free"
        )
    check_writable(job.target, photo, size)
    job.target.parent.mkdir(parents=True, exist_ok=True)
    for path in job.outputs:
        with suppress(FileNotFoundError):
            path.lstat()  # which refuses a name that is too long
    if not os.access(job.target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(job.target.parent))
