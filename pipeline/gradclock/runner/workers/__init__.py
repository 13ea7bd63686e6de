"""Worker processes, and what crosses to and from them. Nothing here needs torch."""
