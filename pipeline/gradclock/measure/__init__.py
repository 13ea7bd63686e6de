"""Checking and timing: the coordinator, its workers, and what runs inside them."""
