"""What the steps found. It is saved as each one starts and ends, so a cut-off loses one step."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Verdict = Literal["running", "passed", "skipped", "missed", "failed", "timed out"]


class SkippedError(Exception):
    """This machine cannot run the step, for the reason given."""


class FailedError(Exception):
    pass


class TimedOutError(Exception):
    pass


@dataclass
class Check:
    claim: str
    holds: bool
    #: A miss is then no fault, and the simulator has no say in it.
    is_about_speed: bool = False


@dataclass
class Findings:
    checks: list[Check]
    figures: dict[str, Any] = field(default_factory=dict)

    def verdict(self) -> Verdict:
        broken = [check for check in self.checks if not check.holds]
        if not broken:
            return "passed"
        return "missed" if all(check.is_about_speed for check in broken) else "failed"


@dataclass
class Entry:
    step: str
    deadline_seconds: float
    verdict: Verdict = "running"
    seconds: float = 0.0
    reason: str = ""
    findings: Findings = field(default_factory=lambda: Findings([]))

    def __str__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.step} ({self.seconds:.0f} s)"]
        lines += [f"  {'ok' if it.holds else 'NO'}  {it.claim}" for it in self.findings.checks]
        return "\n".join(lines + [f"      {line}" for line in self.reason.splitlines()])


class Report:
    def __init__(self, folder: Path, *, is_simulated: bool) -> None:
        self.folder, self.is_simulated = folder, is_simulated
        self.entries: list[Entry] = []

    def save(self, *, is_finished: bool = False) -> None:
        content = {
            "is_simulated": self.is_simulated,
            "is_finished": is_finished,
            "has_passed": is_finished and self.has_passed(),
            "steps": [asdict(entry) for entry in self.entries],
        }
        draft = self.folder / ".report.json"
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(self.folder / "report.json")

    def has_passed(self) -> bool:
        return all(entry.verdict in ("passed", "skipped") for entry in self.entries)

    def summary(self) -> str:
        heading = "On the simulator, which is no GPU" if self.is_simulated else "On the GPU"
        return "\n".join([f"{heading}:", *(f"  {it.verdict:9}  {it.step}" for it in self.entries)])
