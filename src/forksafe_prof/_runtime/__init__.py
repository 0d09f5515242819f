"""A worker: its life cycle, its identity, its config thread and its part in captures."""
