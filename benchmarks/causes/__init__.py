"""Whether the report names the cause that was planted in a program, and invents none in a healthy one."""
