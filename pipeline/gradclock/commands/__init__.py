"""What each command does, and the worker process that serves them all."""
