"""Fork storms and measurements. Run `python -m stress` from the repository's root."""
