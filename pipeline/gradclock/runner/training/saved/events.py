"""Reading the numbers in a TensorBoard log, where a test's score may be the only copy."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gradclock.runner.training.saved.columns import ROW, Cell, Key, Table

_LENGTH, _CHECKSUM = 8, 4  # bytes


def _records(file: Path) -> Iterator[bytes]:
    """TensorBoard's own reader works out each checksum in Python, which takes far longer."""
    with file.open("rb") as stream:
        while start := stream.read(_LENGTH + _CHECKSUM):
            length = int.from_bytes(start[:_LENGTH], "little")
            if len(record := stream.read(length + _CHECKSUM)) > length:  # or it is half written
                yield record[:length]


def scalars(file: Path) -> Table:
    """A column for each tag, and one for its steps. Raises ImportError without TensorBoard."""
    from tensorboard.compat.proto.event_pb2 import Event

    table = defaultdict[Key, list[Cell]](list)
    for event in map(Event.FromString, _records(file)):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                table[value.tag, ROW].append(value.simple_value)
                table[value.tag, "step", ROW].append(event.step)
    return dict(table)
