target: ../tests/cases/real.py:t5
