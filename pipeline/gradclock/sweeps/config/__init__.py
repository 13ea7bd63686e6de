"""From Hydra files and overrides to a checked plan of comparisons."""
