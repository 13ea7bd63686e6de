"""Whether two loops train alike.

The original leads: at each update it records its weights, gradients and other state. Each other
loop follows: it measures how far its own are from the record, and then takes the leader's weights
and gradients. So rounding errors never pile up, and every update is held to the same tolerance.
"""
