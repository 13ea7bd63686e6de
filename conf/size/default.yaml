# Sized so that the studies take minutes on two cores.
name: default
seconds: 0.5
