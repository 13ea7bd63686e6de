"""The card's own account of `train.py`, with nothing of gradclock's in the process.

For each set of arguments it prints a step's time and busy share, and writes a trace.
"""

import json
import sys
from itertools import islice

from torch.autograd.profiler import record_function

from simulated import train
from simulated.card import card

STEPS = 20


def account(words, trace):
    steps = train.steps(train.read_arguments(words.split()))
    list(islice(steps, 5))
    began, busy_s = max(card.clock.now, card.ends[-1]), card.busy_s
    list(islice(steps, STEPS))
    seconds = max(card.clock.now, card.ends[-1]) - began
    found = {"step_s": seconds / STEPS, "busy": (card.busy_s - busy_s) / seconds}
    card.wait()
    with card.profiling(trace):
        next(steps)
        for number in range(4):
            with record_function(f"ProfilerStep#{number}"):
                next(steps)
    return found


print(json.dumps({words: account(words, f"{i}.json") for i, words in enumerate(sys.argv[1:])}))
