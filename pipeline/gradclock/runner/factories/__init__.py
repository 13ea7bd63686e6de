"""Loading a factory, and building and timing its cases inside a worker."""
