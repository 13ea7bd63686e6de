"""Running a target, which is a factory or a script: workers, timing and checks."""
