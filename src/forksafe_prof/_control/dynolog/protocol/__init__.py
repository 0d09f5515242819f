"""Dynolog's and Kineto's formats: messages, config text and file names."""
