"""Messages between workers, the daemon and the CLI, and the client inside a worker."""
