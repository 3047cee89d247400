"""What a model is trained for. A new task is a subclass of `Task`, listed here."""

from restorers.tasks.base import Task
from restorers.tasks.denoising import AllInOne, Denoising
from restorers.tasks.pairs import Defocus, DualPixel, Pairs
from restorers.tasks.super_resolution import SuperResolution

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (SuperResolution, Denoising, Defocus, DualPixel, AllInOne, Pairs)
}
