"""Scripts that run on several ranks: starting them, keeping them in step, and their exchanges."""
