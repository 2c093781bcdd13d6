"""How the console shows a model's metrics. The JSON files have them all, in the model's `units`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Display:
    units: Mapping[str, str]
    in_thousandths: Collection[str] = ()  # so that eV are shown as meV
    hidden: Collection[str] = ()
    headline: Sequence[str] = ()  # for the line after each validation; by default the first two that have units

    def number(self, name: str, value: float) -> str:
        return f"{1000 * value if name in self.in_thousandths else value:.4g}"

    def unit(self, name: str) -> str:
        unit = self.units.get(name, "")
        return f"m{unit}" if name in self.in_thousandths else unit

    def line(self, metrics: Mapping[str, float], main_metric: str) -> str:
        headline = self.headline or [name for name in metrics if name in self.units][:2]
        shown = [name for name in dict.fromkeys([*headline, main_metric, "loss"]) if name in metrics]
        return ", ".join(f"{name} {self.number(name, metrics[name])} {self.unit(name)}".strip() for name in shown)
