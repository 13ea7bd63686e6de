"""Explaining several ranks: each one's `view` of its steps, their `balance`, and its `clues`."""
