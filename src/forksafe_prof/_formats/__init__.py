"""Trace and stack formats, each with its reader beside its writer."""
