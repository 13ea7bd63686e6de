target: recommenders.py:bag_and_gru
