"""Holding a method to plain autograd, and choosing the first method that agrees with it."""
