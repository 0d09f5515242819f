"""A capture on disk: its control file, its segments, and what its owner observed."""
