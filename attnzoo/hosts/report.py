"""What `swap` and `accelerate` did."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any


@dataclass
class LayerReport:
    """One swapped layer. `carried`, `new` and `dropped` map each weight's name to a remark."""

    name: str
    block: dict[str, Any]
    exact: bool
    """Whether the layer computes what it did before."""
    carried: dict[str, str] = field(default_factory=dict)
    new: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)

    def lines(self) -> tuple[str, ...]:
        lines = []
        for label in ("carried", "new", "dropped"):
            for remark, names in _by_value(getattr(self, label)).items():
                lines.append(f"{label:8}{', '.join(names)}" + (f" ({remark})" if remark else ""))
        return ("same result" if self.exact else "changed", *lines)


@dataclass(repr=False)
class SwapReport:
    spec: dict[str, Any]
    """`swap(fresh_host, **spec)` repeats the swap, ready for `load_state_dict`."""
    swapped: list[LayerReport]
    skipped: dict[str, str]
    """Why each layer that was recognised and left alone was left."""

    def __repr__(self) -> str:
        total = len(self.swapped) + len(self.skipped)
        text = [f"Swapped {len(self.swapped)} of {total} attention layers to {self.spec['name']}"]
        outcomes = {layer.name: layer.lines() for layer in self.swapped}
        outcomes |= {name: ("skipped", reason) for name, reason in self.skipped.items()}
        for (verdict, *lines), names in _by_value(outcomes).items():
            text.append(f"{_some(names)}: {verdict}")
            text += [
                textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 10)
                for line in lines
            ]
        return "\n".join(text)


@dataclass(repr=False)
class AccelerationReport:
    accelerated: dict[str, str]
    """Each layer that has a fast path, and what it was recognised as."""
    skipped: dict[str, str]
    """Why each layer that was recognised and left alone was left."""

    def __repr__(self) -> str:
        total = len(self.accelerated) + len(self.skipped)
        text = [f"Accelerated {len(self.accelerated)} of {total} recognised layers"]
        outcomes = self.accelerated | {name: f"skipped: {x}" for name, x in self.skipped.items()}
        text += [f"{_some(names)}: {outcome}" for outcome, names in _by_value(outcomes).items()]
        return "\n".join(text)


def _by_value(mapping: dict[str, Any]) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for key, value in mapping.items():
        groups[value].append(key)
    return groups


def _some(names: list[str]) -> str:
    if len(names) > 2:
        return f"{len(names)} layers, from {names[0]} to {names[-1]}"
    return " and ".join(name or "the model" for name in names)
