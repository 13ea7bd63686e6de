target: ../tests/cases/real.py:torch_transformer
