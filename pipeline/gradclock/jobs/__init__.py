"""Carrying out a plan: one job, a sweep, a comparison of two factories, an explanation."""
