"""The workload contract, loading a factory, and the built-in models."""
