target: ../tests/cases/real.py:vit
