"""Sending a factory to the workers."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would blank the file name that messages need
            return marshal.loads, (marshal.dumps(obj, 2),)
        return super().reducer_override(obj)


def pickled(factory: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(factory)
    return file.getvalue()
