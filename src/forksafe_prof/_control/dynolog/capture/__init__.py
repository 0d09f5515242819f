"""Runs in a command, or in a child of the daemon: takes a capture that involves Kineto or Dynolog."""
