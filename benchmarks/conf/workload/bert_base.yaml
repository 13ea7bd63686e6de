target: full_size.py:bert_base
