"""Imported by the .pth entry when FSPROF is set. Arms any interpreter but our own CLI and daemon."""

from forksafe_prof import start
from forksafe_prof._worker.identity import program_name

if program_name() not in ("fsprof", "forksafe_prof"):
    start()
