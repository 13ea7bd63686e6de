target: yardsticks.py:floor
quantities: [per_sample]
yardstick: true
