"""A worker's connection to the daemon."""
