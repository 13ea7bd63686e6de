target: ../tests/cases/real.py:resnet_frozen_statistics
