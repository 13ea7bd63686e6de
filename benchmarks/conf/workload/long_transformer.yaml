target: other_models.py:long_transformer
