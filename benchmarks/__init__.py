"""Measurements. Nothing here is a test: each script prints its figures."""
