target: ../tests/cases/real.py:bert_classifier
