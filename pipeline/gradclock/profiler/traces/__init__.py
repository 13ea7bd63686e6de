"""What `torch.profiler` writes: reading it, and finding where the host and the device lose time."""
