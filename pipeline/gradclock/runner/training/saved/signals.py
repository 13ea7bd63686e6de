"""Comparing two pictures, two sounds, or two files of plain bytes."""

import wave
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from gradclock.runner.training.state import Values, stride

_PICTURES = "PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP"
_SAMPLED = 1 << 18  # numbers of each file
_SMALL = 0.01  # a smaller number may be all rounding, unless most are so small
_VISIBLE = 0.02  # of a picture's or a sound's range. Rounding moves a value by less.
_MOST_CLASSES = 32  # a picture with no more values than that is a mask
_ON_AN_EDGE = 0.001  # of its pixels, which rounding may give another class


class Medium(Enum):
    PICTURE = auto()
    PLOT = auto()
    SOUND = auto()
    BYTES = auto()  # taken as float32


class Signal(NamedTuple):
    medium: Medium
    length: int
    sample: Values


def _sampled(medium: Medium, values: Values) -> Signal:
    sample = values[:: stride(len(values), _SAMPLED)]
    return Signal(medium, len(values), np.array(sample, np.float32))


def decoded(file: Path) -> Signal | None:
    """If it is a picture or a sound. Of a sound, each sample's highest byte."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, "r", _PICTURES) as image:
        medium = Medium.PLOT if "Matplotlib" in image.info.get("Software", "") else Medium.PICTURE
        frames = [np.asarray(frame).ravel() for frame in ImageSequence.Iterator(image)]
        return _sampled(medium, np.concatenate(frames))
    with suppress(EOFError, wave.Error), wave.open(str(file)) as sound:
        samples, width = sound.readframes(sound.getnframes()), sound.getsampwidth()
        return _sampled(Medium.SOUND, np.frombuffer(samples, np.int8)[width - 1 :: width])
    return None


def of_bytes(file: Path) -> Signal:
    data = np.memmap(file, np.uint8, "r")
    return _sampled(Medium.BYTES, data[: len(data) - len(data) % 4].view(np.float32))


def share_off(ours: Signal, theirs: Signal, tolerance: float) -> float:
    """In plain bytes, times cannot be told from weights, so it is all of them or none."""
    if (ours.medium, ours.length) != (theirs.medium, theirs.length) or not theirs.length:
        return 1.0
    if theirs.medium is Medium.BYTES:
        with np.errstate(all="ignore"):
            small = min(_SMALL, float(np.median(abs(np.nan_to_num(theirs.sample)))))
            is_near = np.allclose(ours.sample, theirs.sample, tolerance, tolerance * small, True)
        return float(not is_near)
    is_mask = len(np.unique(theirs.sample)) <= _MOST_CLASSES
    least = 0 if is_mask else _VISIBLE * np.ptp(theirs.sample)
    share = float(np.mean(abs(ours.sample - theirs.sample) > least))
    return share if share > _ON_AN_EDGE or theirs.medium is Medium.PLOT else 0.0
