target: other_models.py:deep_mlp
