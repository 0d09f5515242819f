"""The report's phases under real frameworks, against each program's own clock."""
