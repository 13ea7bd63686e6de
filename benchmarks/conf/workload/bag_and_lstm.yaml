target: recommenders.py:bag_and_lstm
