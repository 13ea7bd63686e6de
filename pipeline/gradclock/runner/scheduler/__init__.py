"""Who is timed when: fresh workers for each repeat, in which the cases take turns."""
