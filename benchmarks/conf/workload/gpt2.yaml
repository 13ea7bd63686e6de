target: ../tests/cases/real.py:gpt2
