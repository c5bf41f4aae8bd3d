"""Tile choices for each family of GPUs, kept as the JSON tables beside this file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from aotriton.image import Tiling

FORMAT = 1
_SHARED_TABLES = {
    "gfx90a": "cdna",
    "gfx942": "cdna",
    "gfx950": "cdna",
    "gfx1100": "rdna",
    "gfx1201": "rdna",
}


@dataclass(frozen=True)
class Rule:
    kernel: str
    variant: str  # or "any"
    element_bits: int
    max_head_dim: int
    tiling: Tiling

    @property
    def scope(self) -> tuple[str, bool, str, int, int]:
        """Sorts the narrowest rule first."""
        return (
            self.kernel,
            self.variant == "any",
            self.variant,
            self.element_bits,
            self.max_head_dim,
        )


def _without_defaults(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value for name, value in fields if value}


def element_bits(dtype: str) -> int:
    return 32 if dtype == "fp32" else 16


@dataclass(frozen=True)
class TuningTable:
    """Rules for one variant were measured on `measured_on`; those for "any" were not."""

    path: Path
    measured_on: str | None
    command: str | None
    rules: tuple[Rule, ...]

    @staticmethod
    def for_architecture(architecture: str) -> TuningTable:
        """Its own rules, over those that it shares with its family."""
        own = Path(__file__).with_name(f"{architecture}.json")
        if architecture not in _SHARED_TABLES:
            return TuningTable.load(own)
        shared = TuningTable.load(own.with_stem(_SHARED_TABLES[architecture]))
        if not own.exists():
            return shared
        table = TuningTable.load(own)
        return replace(table, rules=shared.rules).with_rules(list(table.rules))

    @staticmethod
    def load(path: Path) -> TuningTable:
        stored = json.loads(path.read_text())
        if stored["format"] != FORMAT:
            raise ValueError(f"{path} has format {stored['format']}, expected {FORMAT}")
        rules = (Rule(**rule | {"tiling": Tiling(**rule["tiling"])}) for rule in stored["rules"])
        return TuningTable(path, stored["measured_on"], stored["command"], tuple(rules))

    def save(self) -> None:
        header = {"format": FORMAT, "measured_on": self.measured_on, "command": self.command}
        rules = ",\n".join(
            f"    {json.dumps(asdict(rule, dict_factory=_without_defaults))}" for rule in self.rules
        )
        fields = "".join(f'  "{name}": {json.dumps(value)},\n' for name, value in header.items())
        self.path.write_text(f'{{\n{fields}  "rules": [\n{rules}\n  ]\n}}\n')

    def with_rules(self, new_rules: list[Rule]) -> TuningTable:
        by_scope = {rule.scope: rule for rule in (*self.rules, *new_rules)}
        return replace(self, rules=tuple(by_scope[scope] for scope in sorted(by_scope)))

    def tiling(self, kernel: str, variant: str, dtype: str, head_dim: int) -> Tiling:
        for rule in self.rules:
            if (
                rule.kernel == kernel
                and rule.variant in (variant, "any")
                and rule.element_bits == element_bits(dtype)
                and head_dim <= rule.max_head_dim
            ):
                return rule.tiling
        raise ValueError(f"{self.path} has no rule for {kernel} {variant} {dtype} d={head_dim}")
