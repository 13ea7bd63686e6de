"""Stands in for the `mkdir` program, which scripts often call, where only Python is redirected."""

import argparse
from pathlib import Path

parser = argparse.ArgumentParser("mkdir")
parser.add_argument("folders", nargs="+", type=Path)
parser.add_argument("-p", "--parents", action="store_true")
parser.add_argument("-v", "--verbose", action="store_true")
parser.add_argument("-m", "--mode")
options = parser.parse_args()
for folder in options.folders:
    folder.mkdir(parents=options.parents, exist_ok=options.parents)
