"""Profiles of programs that time themselves, held against their own clocks."""
