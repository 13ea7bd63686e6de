target: overhead.py:bag_and_lstm
