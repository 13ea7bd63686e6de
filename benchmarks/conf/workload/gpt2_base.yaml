target: full_size.py:gpt2_base
