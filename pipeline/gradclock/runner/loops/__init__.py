"""Running a target as a training loop, one step at a time."""
