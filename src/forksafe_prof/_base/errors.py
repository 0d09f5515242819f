"""The errors that reach users. Each message names the value at fault and what to try."""


class FsprofError(Exception):
    """Base of every error that forksafe_prof raises on purpose."""


class UsageError(FsprofError, ValueError):
    """A bad option, value or output path. Nothing has been recorded."""


class FormatError(FsprofError):
    """Bytes that are not what their format says."""


def describe(error: BaseException) -> str:
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, MemoryError):
        return "out of memory (is `ulimit -v` set?)"
    return str(error) if isinstance(error, FsprofError) else f"{type(error).__name__}: {error}"
