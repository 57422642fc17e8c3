"""What a run says about how it read one task."""

from collections.abc import Sequence

NAMES_SHOWN = 20


class Remarks:
    """Each is said once, however often the files are read. A warning also goes into the tables and into an export."""

    def __init__(self, task: str) -> None:
        self.task = task
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}

    def note(self, text: str) -> None:
        self.notes[f"{self.task} {text}"] = None

    def warn(self, text: str) -> None:
        self.warnings[f"{self.task} {text}" + ("..." if text.endswith("=") else ".")] = None

    def key(self, name: str) -> str:
        return f"stream.tasks.{self.task}.{name}"


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
