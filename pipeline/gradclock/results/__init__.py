"""Records of cases and samples, their statistics, and the file format."""
