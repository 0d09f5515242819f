"""Captures that involve Kineto or Dynolog, as a command takes them."""
