# Sized so that all the studies fit in ten minutes on two cores.
name: default
seconds: 0.5
