target: pretrained.py:distilgpt2
