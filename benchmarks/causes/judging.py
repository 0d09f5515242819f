"""What each program says a right first finding is. Its `EXPECTED` has these keys:

kinds      Those that are right. A healthy program has none, and may get only `hot-spot`.
functions  The finding's title must name one of them, if there are any.
words      Its text must hold one of them, if there are any.
has_fix    With the argument `fixed`, the program does the same work without the cause.
"""

import ast
import re
from pathlib import Path
from typing import Any

PROGRAMS = Path(__file__).parent / "programs"


def expected_of(program: Path) -> dict[str, Any]:
    for node in ast.parse(program.read_text()).body:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "EXPECTED":
            return dict(ast.literal_eval(node.value))
    raise ValueError(f"{program} has no EXPECTED")


def is_right(findings: list[dict[str, Any]], expected: dict[str, Any]) -> bool:
    if not expected["kinds"]:
        return {finding["kind"] for finding in findings} == {"hot-spot"}
    first = findings[0]
    text = " ".join([first["title"], *first["evidence"]]).lower()
    named = set(re.findall(r"(\w+|<module>) \(\w+\.py:\d+\)", first["title"]))
    return (
        first["kind"] in expected["kinds"]
        and (not expected["functions"] or not named.isdisjoint(expected["functions"]))
        and (not expected["words"] or any(word.lower() in text for word in expected["words"]))
    )
