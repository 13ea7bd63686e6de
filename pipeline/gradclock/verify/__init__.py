"""Whether two gradients are the same. `rule` decides; the others gather what it judges."""
