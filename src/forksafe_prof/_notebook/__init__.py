"""What a notebook loads on first use: the `%%fsprof` magic, and the display of a trace."""
