"""Timing: the clock, the schedule of turns, and recovery from failures."""
