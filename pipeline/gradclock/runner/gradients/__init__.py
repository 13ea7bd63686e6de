"""Holding a factory's result against plain autograd, or against another factory's."""
