"""Prints what `gradclock.observe` finds in `train.py`, for each set of arguments."""

import json
import sys
from itertools import islice

import gradclock
from simulated import train


def explained(words):
    steps = train.steps(train.read_arguments(words.split()))
    with gradclock.observe() as seen:
        list(islice(steps, 46))
    return seen._explained()


print(json.dumps({words: explained(words) for words in sys.argv[1:]}))
