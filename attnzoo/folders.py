"""The folders that the project keeps in the user's cache, unless a variable moves them."""

import os
from pathlib import Path


def data_root() -> Path:
    """Where datasets are found by name."""
    return _folder_from("ATTNZOO_DATA", "attnzoo")


def cache_root() -> Path:
    """For what can be made again."""
    return _folder_from("ATTNZOO_CACHE", "attnzoo-cache")


def _folder_from(variable: str, default: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(variable) or cache / default).expanduser()
