"""What a benchmark reports, in a form that prints and that goes into JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    """A number, and the target that it must reach or stay within."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        text = f"{self.name} {self.value:.2f}" if isinstance(self.value, float) else f"{self.name} {self.value}"
        if self.at_least is not None:
            return f"{text} (target >= {self.at_least}: {'met' if self.value >= self.at_least else 'NOT MET'})"
        if self.at_most is not None:
            return f"{text} (target <= {self.at_most}: {'met' if self.value <= self.at_most else 'NOT MET'})"
        return text


@dataclass(frozen=True)
class Row:
    label: str
    figures: list[Figure]
    microseconds: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        times = ", ".join(f"{name} {time:.1f}" for name, time in self.microseconds.items())
        return f"  {self.label}  {'; '.join(map(str, self.figures))}{f'  [us: {times}]' if times else ''}"
