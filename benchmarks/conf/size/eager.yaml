# Leaves out the compiled entries.
name: eager
seconds: 1
