"""The fork protocol: the guard, the runtime threads, and the hooks that order them."""
