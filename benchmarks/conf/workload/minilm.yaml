target: pretrained.py:minilm
