"""Plain typed data that every layer shares. Nothing here needs torch."""
