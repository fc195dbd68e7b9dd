"""Dataset validation problems, collected so that one run reports all of them."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from refinecap.errors import UserError

_MAX_DETAIL_LENGTH = 200


class ProblemKind(NamedTuple):
    name: str
    hint: str
    is_fatal: bool = False
    """If True, a run aborts. Otherwise it logs the problem and continues."""


class Problem(NamedTuple):
    kind: ProblemKind
    file: Path
    location: int | str
    """A line number, a JSON path such as `annotations[7]`, or empty."""
    detail: str

    def to_dict(self) -> dict[str, object]:
        return {
            "problem": self.kind.name,
            "stops": self.kind.is_fatal,
            "file": str(self.file),
            "line" if isinstance(self.location, int) else "item": self.location or None,
            "detail": self.detail,
        }

    def __str__(self) -> str:
        location = f"line {self.location}" if isinstance(self.location, int) else self.location
        prefix = f"{self.file}, {location}" if location else str(self.file)
        text = f"{prefix}: {self.detail}" if self.detail else prefix
        return text if text.isprintable() else repr(text)[1:-1]  # escape control characters


@dataclass
class Problems:
    items: list[Problem] = field(default_factory=list)

    def add(
        self, kind: ProblemKind, file: Path, location: int | str = "", detail: str = ""
    ) -> None:
        if len(detail) > _MAX_DETAIL_LENGTH:
            detail = detail[:_MAX_DETAIL_LENGTH] + "..."
        self.items.append(Problem(kind, file, location, detail))

    @property
    def has_fatal(self) -> bool:
        return any(problem.kind.is_fatal for problem in self.items)

    def format_report(self, max_examples: int) -> str:
        """Format each kind with its count and first `max_examples` items, fatal kinds last."""
        by_kind = defaultdict(list)
        for problem in self.items:
            by_kind[problem.kind].append(problem)
        lines = []
        for kind, occurrences in sorted(by_kind.items(), key=lambda item: item[0].is_fatal):
            label = "Must fix" if kind.is_fatal else "Note"
            lines.append(f"{label}: {kind.name} ({len(occurrences):,}). {kind.hint}")
            lines += [f"  {problem}" for problem in occurrences[:max_examples]]
            if len(occurrences) > max_examples:
                omitted = len(occurrences) - max_examples
                lines.append(f"  and {omitted:,} more, which `refinecap check DATA --json` lists")
        return "\n".join(lines)

    def raise_if_fatal(self) -> None:
        if self.has_fatal:
            fatal = Problems([problem for problem in self.items if problem.kind.is_fatal])
            raise UserError(
                f"The dataset failed validation.\n{fatal.format_report(max_examples=20)}"
            )
