"""Helpers around torch: its private API, trees of tensors, random state and stack frames."""
