"""Errors that point to the nearest right name."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """The error for a `name` that is not among the `known` ones of its `kind`."""
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower(), choices, n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return ValueError(f"unknown {kind} {name!r}: {hint}Choose from: {', '.join(choices) or 'none'}")
