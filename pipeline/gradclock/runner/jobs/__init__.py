"""Carrying out a plan: measuring its comparisons, and keeping a journal of them."""
