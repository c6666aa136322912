"""What a benchmark reports, in a form that prints and that goes into JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    """A number, and the target that it must reach or stay within."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool:
        if self.at_least is not None:
            return self.value >= self.at_least
        return self.at_most is None or self.value <= self.at_most

    def __str__(self) -> str:
        text = f"{self.name} {self.value:.2f}" if isinstance(self.value, float) else f"{self.name} {self.value}"
        if self.at_least is None and self.at_most is None:
            return text
        target = f"<= {self.at_most}" if self.at_least is None else f">= {self.at_least}"
        return f"{text} (target {target}: {'met' if self.is_met else 'NOT MET'})"


@dataclass(frozen=True)
class Row:
    label: str
    figures: list[Figure]
    microseconds: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        times = ", ".join(f"{name} {time:.1f}" for name, time in self.microseconds.items())
        return f"  {self.label}  {'; '.join(map(str, self.figures))}{f'  [us: {times}]' if times else ''}"
