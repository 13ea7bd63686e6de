target: ../tests/cases/real.py:unet
