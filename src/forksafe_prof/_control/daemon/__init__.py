"""The daemon, which knows the workers of one user on one host, and the way to reach it."""
