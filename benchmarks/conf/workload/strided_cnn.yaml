target: other_models.py:strided_cnn
