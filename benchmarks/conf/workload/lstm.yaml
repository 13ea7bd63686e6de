target: ../tests/cases/real.py:lstm
