"""What a command can find out about its own installation without the C module."""

from forksafe_prof import status


def why_no_c_module() -> str:
    """Empty if it has loaded."""
    return next((problem["message"] for problem in status()["problems"] if problem["name"] == "import"), "")
