"""The sources of events inside a worker."""
