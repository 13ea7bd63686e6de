# The sizes at which the questions were first asked.
name: full
seconds: 3
