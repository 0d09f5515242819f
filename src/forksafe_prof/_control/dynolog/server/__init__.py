"""Runs in the daemon: answers `dyno` and Kineto, or polls a real Dynolog."""
