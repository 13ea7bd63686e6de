# The least that exercises every stage. Its figures mean little.
name: smoke
seconds: 0.03
