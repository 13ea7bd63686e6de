"""What `findings.json` holds. Times are in seconds, and a share is of one call's time."""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, dataclass_transform


@dataclass_transform(kw_only_default=True)
class _Record(dict[str, Any]):
    """Its fields are both keys and attributes."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in self:
                raise AttributeError(name)
            return self[name]


class Place(_Record):
    file: str
    line: int
    module: str


class Finding(Place):
    """A cause of slowness, with its line: `finding.cause` and `finding["cause"]` are the same."""

    cause: str
    share: float
    evidence: str
    fix: str
    confirmed_speedup: float | None  # old time over new, where the fix was tried


class LineCost(Place):
    """The time that a source line takes, and the memory that it allocates."""

    forward_s: float
    backward_s: float
    share: float
    forward_bytes: int
    backward_bytes: int


class Explanation(TypedDict):
    findings: list[Finding]
    lines: list[LineCost]
    modules: dict[str, float]
    phases: dict[str, float]
    call_s: float
    on_gpu: bool  # whether lines are charged their kernels' time
    workload: str
    dropped: list[dict[str, str]]  # the cause, and the outcome of trying its fix
    sources: dict[str, dict[str, str]]  # by file and line number
    quantity: NotRequired[str]
    method: NotRequired[str]
