target: ../tests/cases/real.py:llama
