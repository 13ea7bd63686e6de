"""The weights that a script leaves behind, in its files and in its models, and their comparison."""
