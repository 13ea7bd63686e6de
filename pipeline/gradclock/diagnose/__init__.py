"""What `explain` runs in a worker: attribution to source lines, and a detector per cause."""
