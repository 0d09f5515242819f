"""The drop-in: importing this arms the process and all its Python descendants."""

from forksafe_prof import start as _start

_start()
