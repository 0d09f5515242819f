"""Everything that runs inside the user's job, on the standard library alone."""
