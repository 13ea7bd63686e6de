"""The pipeline: Hydra, plans, the studies and their models, DVC and MLflow."""
