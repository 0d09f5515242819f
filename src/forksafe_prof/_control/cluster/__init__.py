"""Many hosts: who they are, how they are reached, and how their traces become one."""
