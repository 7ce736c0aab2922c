"""The status of the IPAMGCConfig. Its CRD is generated from these models."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from ipamgc.core.times import format_duration, parse_rfc3339
from ipamgc.core.words import counted

RECENT_RELEASES = 50
RECENT_REPAIRS = 50
USED_ELSEWHERE = 500
HEARTBEAT_SECONDS = 30
# Three heartbeats, and half a minute for a takeover or for clocks that disagree.
_SILENCE_SECONDS = 120
SHUT_DOWN = "ShutDown"


class StatusModel(BaseModel):
    """Lenient, so that a status written by any other release still opens."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Condition(StatusModel):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str = ""
    message: str = ""
    last_transition_time: str = ""


class Release(StatusModel):
    time: str = ""
    ip: str = ""
    reason: str = ""
    pod: str = ""
    node: str = ""
    handle: str = ""
    pool: str = ""


class Repair(Release):
    kind: str = ""


class Counts(StatusModel):
    blocks: int = 0
    allocations: int = 0
    leaked: int = 0
    released: int = Field(0, description="Addresses freed since this resource was created.")
    repaired: int | None = Field(None, description="Repairs since this resource was created.")


class LastPass(StatusModel):
    time: str = Field("", json_schema_extra={"format": "date-time"})
    duration_seconds: float = 0
    full_scan: bool = False


class DryRunOutcomes(StatusModel):
    since: str = Field("", json_schema_extra={"format": "date-time"})
    decided: int = Field(0, description="Writes that it would have made.")
    contradicted: int = Field(0, description="Of those, addresses that then showed a sign of use.")
    freed_elsewhere: int = Field(0, description="Leaks that it found, and someone else freed.")
    standing: int = Field(
        0, description="Decisions that a restart makes again, and does not count."
    )

    @property
    def sentence(self) -> str:
        return (
            f"In dry-run since {self.since}, ipamgc decided on {counted(self.decided, 'write')}, "
            f"of which {self.contradicted:,} proved wrong, and found "
            f"{counted(self.freed_elsewhere, 'leak')} that someone else then freed."
        )


class Use(StatusModel):
    ip: str = ""
    node: str = ""


class Status(StatusModel):
    observed_generation: int = 0
    mode: str = Field("", description="DryRun, Enforcing, or Stopped while a gate is shut.")
    heartbeat: str | None = Field(
        None,
        description=f"The leader renews this every {HEARTBEAT_SECONDS} s. "
        "When it is old, so is all the rest.",
        json_schema_extra={"format": "date-time"},
    )
    datastore: str | None = Field(None, description="Usable, Unusable or Unknown.")
    conditions: list[Condition] = []
    counts: Counts | None = None
    findings: dict[str, int] = Field({}, description="Current findings, by kind.")
    last_pass: LastPass | None = None
    dry_run_outcomes: DryRunOutcomes | None = None
    recent_releases: list[Release] = Field(
        [], description=f"The last {RECENT_RELEASES} addresses freed, newest first."
    )
    recent_repairs: list[Repair] = Field(
        [], description=f"The last {RECENT_REPAIRS} repairs, newest first."
    )
    used_elsewhere: list[Use] = Field(
        [], description="Nodes where a container may have an address that IPAM does not put there."
    )


def parse_status(raw: Any) -> Status:
    try:
        return Status.model_validate(raw or {})
    except ValidationError:
        return Status()


def why_idle(status: Status, *, now: float) -> str:
    """Empty if a stored status shows a controller at work. Else a clause that says why not."""
    ready = next((each for each in status.conditions if each.type == "Ready"), None)
    seen = parse_rfc3339(status.heartbeat or "")
    if not seen:
        return "no controller has reported on this cluster"
    ago = format_duration(max(0, round(now - seen)))
    if ready and ready.reason == SHUT_DOWN:
        return f"the controller shut down {ago} ago"
    if now > seen + _SILENCE_SECONDS:
        return f"the controller has not reported for {ago}"
    if ready and ready.status != "True":
        return f"the controller is not ready ({ready.message})"
    return ""
