target: overhead.py:bag_and_gru
