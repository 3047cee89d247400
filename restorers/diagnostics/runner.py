"""`restorers.diagnose`: every diagnostic of one model, and its pictures."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from torch import Tensor, nn

from attnzoo.suggest import unknown
from restorers.configs.fields import Names, Source, comma_separated
from restorers.data.images import read_image, with_channels
from restorers.devices import Device, pick_device
from restorers.diagnostics import equivariance, generalisation, influence, ntk, pictures, samples
from restorers.diagnostics.probe import Probe
from restorers.diagnostics.subjects import Subject, open_subject
from restorers.tasks import Denoising
from restorers.tasks.base import Degradation
from restorers.terminal import progress_bars, report_progress
from restorers.user_blocks import failure_in_user_code

MEASURES = ("equivariance", "ntk", "srga")


@dataclass
class Diagnosis:
    """Lower is better in every figure. One that was not measured is None, and `notes` say why."""

    model: str
    shift_error: float | None = None
    turn_error: float | None = None
    flip_error: float | None = None
    """These three are relative to what the model changes in its input."""
    errors_of_output: dict[str, float] = field(default_factory=dict)
    """The same three, relative to the whole output."""
    ntk: float | None = None
    srga: float | None = None
    """The mean of `srga_by_test`."""
    srga_by_test: dict[str, float] = field(default_factory=dict)
    shift_map: list[list[float]] | None = None
    """The error of each shift, by [down][right]. It is measured with the pictures."""
    pictures: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def diagnose(
    model: nn.Module | Source,
    out: Source | None = None,
    *,
    only: Names = None,
    size: int = equivariance.SIZE,
    shifts: int | None = None,
    image: Source | None = None,
    pixel: tuple[int, int] | None = None,
    layer: str | None = None,
    patches: int = generalisation.PATCHES,
    patch_size: int = generalisation.SIDE,
    sigma: float | None = None,
    degrade: Degradation | None = None,
    fresh: ntk.Fresh | None = None,
    channels: int | None = None,
    float64: bool = False,
    blocks: Names = None,
    device: Device = None,
    **options: Any,
) -> Diagnosis:
    """Equivariance errors, the NTK's condition number and SRGA. A module is left as it was.

    Args:
        model: A model as for `evaluate`, a preset or a block.
        out: A folder for the pictures. Without it, none are drawn.
        only: Some of "equivariance", "ntk" and "srga".
        size: The input's side.
        shifts: The heat map's largest shift.
        image, pixel: The file whose middle the pictures show, and the (row, column) traced in it.
        layer, patches, patch_size: As for `srga_scores`.
        sigma, degrade: The inputs' noise, or their whole degradation. By default as in training.
        fresh: Builds the model untrained from a seed, for the NTK.
        channels: The input's, if they are neither 3 nor 1.
        float64: Tells an exact symmetry from a near one.
        blocks, device: As for `evaluate`.
        **options: The preset's or block's.
    """
    asked = [each.lower() for each in comma_separated(only)]
    for measure in set(asked).difference(MEASURES):
        raise unknown("measure", measure, MEASURES)
    if out is None and (shifts, image, pixel) != (None, None, None):
        raise ValueError("shifts, image and pixel are for the pictures: give a folder, as --out")
    equivariance.check_size(size, 1 if shifts is None else shifts)
    named = isinstance(model, str | Path)
    result = Diagnosis(str(model) if named else type(model).__name__)
    try:
        subject = open_subject(model, blocks, **options)
    except TypeError as error:  # wrong options
        raise ValueError(failure_in_user_code(error) or f"{result.model}: {error}") from error
    block = subject.kind == "block"
    probe = Probe(subject.net, pick_device(device) if named else device, channels, float64 or block)
    if named and subject.kind != "model":
        result.notes.append("Equivariance is measured with random weights.")
    degrade = degrade or _usual_degradation(probe, sigma, result.notes)
    if probe.is_random():
        result.notes.append("The model is random even in eval mode, and that counts as error.")
    layer = generalisation.feature_layer(probe, layer)
    measures = asked or _usual_measures(subject, probe, layer, result.notes)
    if out is not None:  # first, so that a mistake in these is found at once
        shown = _shown(image, probe, size, degrade)
        pixel = pixel or (shown.shape[2] // 2, shown.shape[3] // 2)
        influence.check_pixel(pixel, shown)
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)

    with progress_bars() as bars:
        if "equivariance" in measures:
            report_progress("Measuring equivariance")
            errors = equivariance.equivariance_errors(probe, size=size, degrade=degrade)
            for kind, each in errors.items():
                setattr(result, f"{kind}_error", each.of_change)
                result.errors_of_output[kind] = each.of_output
        if "ntk" in measures:
            report_progress("Measuring the NTK")
            if (fresh := fresh or subject.fresh) is None:
                result.notes.append("The NTK is that of the weights given, not of new ones.")
            result.ntk = ntk.mean_ntk_condition(probe, fresh)
        if "srga" in measures:
            report_progress("Measuring SRGA")
            result.notes.append(f"SRGA's features are the input of the layer {layer!r}.")
            track = partial(bars.track, description="SRGA")
            result.srga_by_test = generalisation.srga_scores(
                probe,
                layer=layer,
                patches=patches,
                patch_size=patch_size,
                degrade=degrade,
                track=track,
            )
            result.srga = fmean(result.srga_by_test.values())
        if out is not None and pixel is not None:
            report_progress("Drawing the pictures")
            most = shifts or min(16 if block else 8, size // 3)
            track = partial(bars.track, description="shifts")
            heat = equivariance.shift_errors(probe, most, size=size, degrade=degrade, track=track)
            result.shift_map = heat.tolist()
            for name, figure in _figures(result.model, probe, heat, shown, pixel).items():
                result.pictures.append(pictures.save_picture(figure, folder / f"{name}.png"))
    return result


def _usual_degradation(probe: Probe, sigma: float | None, notes: list[str]) -> Degradation | None:
    """Noise of `sigma`, or else what the model was trained on: for noise, its middle test level."""
    if sigma is None and (task := probe.model.task):
        if not isinstance(task, Denoising):
            return task.degrade_repeatably if task.synthetic else None
        sigma = median(task.scored_sigmas)
        notes.append(f"The inputs have noise of σ {sigma:g}.")
    return None if sigma is None else samples.with_noise(sigma, probe.scale)


def _usual_measures(
    subject: Subject, probe: Probe, layer: str | None, notes: list[str]
) -> list[str]:
    """All that mean something for this subject."""
    obstacles: dict[str, str] = {}
    if subject.kind == "block":
        notes.append("For a block's NTK and SRGA, train it in a restorer: see `attnzoo ablate`.")
        return ["equivariance"]
    if not ntk.named_weights(probe.net):
        obstacles["ntk"] = 'No NTK: the model has no parameter with "weight" in its name.'
    if subject.kind == "preset":
        obstacles["srga"] = "No SRGA: it describes a trained model."
    elif layer is None:
        obstacles["srga"] = "No SRGA: the model has no upsampler or convolution, so name a layer."
    notes.extend(obstacles.values())
    return [measure for measure in MEASURES if measure not in obstacles]


def _shown(image: Source | None, probe: Probe, size: int, degrade: Degradation | None) -> Tensor:
    """The middle of the user's image, or of the default photo."""
    if image is None:
        photo = samples.photos(probe.channels, probe.scale, degrade, count=1)[0]
        # A model of the user's may need sides that it can halve a few times.
        limits = [side - side % 16 for side in photo.shape[1:]]
    else:
        pixels = read_image(Path(image).expanduser())
        colours = with_channels(pixels, 1 if probe.channels == 1 else 3)
        photo, limits = samples.as_input(colours, probe.channels), list(pixels.shape[:2])
    return samples.crop(photo, min(size, limits[0]), min(size, limits[1]))


def _figures(
    title: str, probe: Probe, heat: np.ndarray, image: Tensor, pixel: tuple[int, int]
) -> dict[str, pictures.Figure]:
    gradient = influence.dependence(probe, image, pixel)
    figures = {
        "shifts": pictures.draw_shifts({title: heat}),
        "dependence": pictures.draw_dependence({title: gradient}, image, pixel),
    }
    if offsets := influence.learned_offsets(probe, image):
        figures["offsets"] = pictures.draw_offsets(offsets, image)
    return figures
