"""What `patch` did."""

from dataclasses import dataclass
from typing import NamedTuple

NAMES_SHOWN = 3


class Entry(NamedTuple):
    """One module in a report.

    Attributes:
        name: Its name in `named_modules()`.
        kind: What it was recognised as, such as "dense block".
        reason: Why it was skipped, or why it runs its own forward for now. Empty if it is on the ops.
    """

    name: str
    kind: str
    reason: str = ""


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` did. Printing it gives a summary.

    Attributes:
        replaced: The modules that were replaced, each with its `name`, `kind` and `reason`.
        skipped: Those that were recognised and left alone. The `reason` of each says why.
    """

    replaced: tuple[Entry, ...]
    skipped: tuple[Entry, ...]

    def __repr__(self) -> str:
        lines = []
        for title, entries in ("Replaced", self.replaced), ("Skipped", self.skipped):
            groups: dict[tuple[str, str], list[str]] = {}
            for name, kind, reason in entries:
                groups.setdefault((kind, reason), []).append(name or "the model itself")
            lines += [f"{title}:"] if groups else []
            for (kind, reason), names in groups.items():
                more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
                lines.append(f"  {len(names)} x {kind}: {', '.join(names[:NAMES_SHOWN])}{more}")
                lines += [f"      {reason}"] if reason else []
        return "\n".join(lines) or "Found no module to replace."
