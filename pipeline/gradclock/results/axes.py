"""The axes of a case, which are the first columns of `cases.csv`."""

from dataclasses import dataclass, fields

SCRIPT = "script"  # the method of a loop that is the user's own


@dataclass(frozen=True)
class Case:
    workload: str
    quantity: str = "gradient"
    method: str = "backward"
    device: str = "cpu"
    batch_size: int = 1
    layout: str = "as_built"
    precision: str = "as_built"
    threads: int = 1
    ranks: int = 1
    args: str = ""  # the factory's other arguments, as a JSON object


AXES = tuple(axis.name for axis in fields(Case))


LAYOUTS = ("as_built", "contiguous", "permuted", "strided", "channels_last")


PRECISIONS = ("as_built", "fp32", "tf32", "bf16")
