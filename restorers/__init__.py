"""Image restorers built on attnzoo's blocks, with their training, scoring and ablation.

The names are imported on first use, so that the command line starts without torch.
"""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from restorers.ablation.runner import ablate
    from restorers.acceleration import optimize
    from restorers.data.downloads import download
    from restorers.diagnostics.runner import diagnose
    from restorers.evaluation.profiling import profile
    from restorers.evaluation.scoring import evaluate
    from restorers.exporting.exporter import export
    from restorers.models import build
    from restorers.models.checkpoint import load, save
    from restorers.restoring.runner import restore
    from restorers.training.trainer import train

_MODULES = {
    "ablate": "ablation.runner",
    "build": "models",
    "diagnose": "diagnostics.runner",
    "download": "data.downloads",
    "evaluate": "evaluation.scoring",
    "export": "exporting.exporter",
    "load": "models.checkpoint",
    "optimize": "acceleration",
    "profile": "evaluation.profiling",
    "restore": "restoring.runner",
    "save": "models.checkpoint",
    "train": "training.trainer",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
