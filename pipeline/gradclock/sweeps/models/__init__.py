"""The built-in workloads. Their data is synthetic, and the caller seeds it."""
