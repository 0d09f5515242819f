"""How far a profile's shares are from the program's own clock, in percentage points, beside py-spy's.

Exits 1 if a function or line of ours is out by more than 3 points, or a planted wait by more than 5.
"""

import argparse
import platform
import sys
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks import commands, harness
from benchmarks.accuracy import profiles, programs, waits
from benchmarks.accuracy.profiles import WHOLE, Setup, Times

_LIMIT_POINTS = 3
_WAIT_LIMIT_POINTS = 5
_LEAST_PLANTED_PERCENT = 2 * _WAIT_LIMIT_POINTS  # with less, a profile that missed the wait might pass
_LEAST_SEEN = 0.9  # of the clock's time; a profile with less is marked


class Share(NamedTuple):
    key: str
    by_clock: float
    by_profile: float

    @property
    def error(self) -> float:
        return abs(self.by_profile - self.by_clock)


def _shares(truth: Times, profile: Times, keys: Iterable[str]) -> list[Share]:
    def percent(times: Times, key: str) -> float:
        return 100 * times.get(key, 0) / (times.get(WHOLE) or 1)

    return [Share(key, percent(truth, key), percent(profile, key)) for key in sorted(keys) if key != WHOLE]


def _worst(shares: list[Share]) -> Share:
    return max(shares, key=lambda share: share.error)


def _cell(truth: Times, profile: Times, shares: list[Share]) -> str:
    """Shares hide lost time. And py-spy, which stops the program, slows deep stacks when it falls behind."""
    seen = profile.get(WHOLE, 0) / truth[WHOLE]
    return f"{_worst(shares).error:4.1f}" + (f" (saw {seen:.0%})" if seen < _LEAST_SEEN else "")


def _show_shares(title: str, truth: Times, profile: Times, shares: list[Share]) -> None:
    title += f": {truth[WHOLE]:.2f} s by the clock, {profile.get(WHOLE, 0):.2f} s in the profile"
    rows = [(key, f"{clock:5.1f}", f"{found:5.1f}", f"{found - clock:+5.1f}") for key, clock, found in shares]
    harness.table(title, ("", "clock, %", "profile, %", "error"), rows)


def _check_programs(names: list[str], setups: dict[str, Setup], options: argparse.Namespace) -> list[str]:
    tools = {"fsprof": profiles.fsprof_times}
    if commands.PY_SPY and not options.no_py_spy:
        tools["py-spy"] = profiles.py_spy_times
    rows, failures = [], []
    for name in names:
        on_cpu = programs.PROGRAMS[name].on_cpu
        rows.append(row := [name, "CPU" if on_cpu else "wall"])
        for cores, setup in setups.items():
            for tool, measure in tools.items():
                try:
                    truth, profile = measure(setup, name, on_cpu)
                except (harness.CommandError, TimeoutError) as error:
                    print(error, file=sys.stderr)
                    row.append("failed")
                    if tool == "fsprof":
                        failures.append(f"{name}, {cores}: it did not run")
                    continue
                shares = _shares(truth, profile, truth)
                if options.verbose:
                    _show_shares(f"{name}, {cores}, {tool}", truth, profile, shares)
                row.append(_cell(truth, profile, shares))
                if tool == "fsprof":
                    failures += _over_limit(f"{name}, {cores}", shares, _LIMIT_POINTS)
    heads = ("", "clock", *(f"{tool}, {cores}" for cores in setups for tool in tools))
    harness.table("The worst error in the share of a function or line, in points", heads, rows)
    return failures


def _check_waits(names: list[str], setups: dict[str, Setup], options: argparse.Namespace) -> list[str]:
    rows, failures = [], []
    for name in names:
        planted = {waits.PLANTS[plant][0] for plant in waits.PROGRAMS[name]}
        rows.append(row := [name])
        for cores, setup in setups.items():
            truth, profile = profiles.fsprof_states(setup, name)
            shares = _shares(truth, profile, {*truth, *filter(profile.get, profile)})
            if options.verbose:
                _show_shares(f"{name}, {cores}", truth, profile, shares)
            percent = sum(share.by_clock for share in shares if share.key in planted)
            remark = " (too little to judge)" if percent < _LEAST_PLANTED_PERCENT else ""
            row += [_cell(truth, profile, shares), f"{percent:.0f}{remark}"]
            failures += _over_limit(f"{name}, {cores}", shares, _WAIT_LIMIT_POINTS)
    heads = ("", *(head for cores in setups for head in (f"fsprof, {cores}", "planted, %")))
    harness.table("The worst error in the share of a state, in points; py-spy names no waits", heads, rows)
    return failures


def _over_limit(title: str, shares: list[Share], limit_points: float) -> list[str]:
    key, by_clock, by_profile = worst = _worst(shares)
    text = f"{title}: {key} has {by_profile:.1f}%, and {by_clock:.1f}% by the clock"
    return [text] if worst.error > limit_points else []


def main() -> None:
    groups = {"programs": list(programs.PROGRAMS), "waits": list(waits.PROGRAMS)}
    known = [*groups, *programs.PROGRAMS, *waits.PROGRAMS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=known, default=groups, metavar="NAME", help=", ".join(known)
    )
    parser.add_argument("--rate", type=int, default=2000, help="for both tools, in Hz (default: 2000)")
    parser.add_argument("--seconds", type=float, default=2, help="for each run (default: 2)")
    parser.add_argument("--no-py-spy", action="store_true", help="takes half the time")
    parser.add_argument("--verbose", "-v", action="store_true", help="show every share")
    options = parser.parse_args()
    if options.rate <= 0 or options.seconds <= 0:
        parser.error("--rate and --seconds must be above 0")
    chosen = [name for choice in options.only for name in groups.get(choice, [choice])]
    noise_points = 50 / (options.rate * options.seconds) ** 0.5
    print(f"Python {platform.python_version()}; each run takes {options.seconds:g} s at {options.rate} Hz.")
    print(f"With all those samples, a share's standard error is at most {noise_points:.1f} points.")
    print("A profile marked (saw N%) lacks the rest of the clock's time, as when a tool cannot keep up.")
    failures = []
    with harness.home() as folder:
        limits = commands.core_limits()
        setups = {cores: Setup(folder, limits[cores], options.rate, options.seconds) for cores in limits}
        for group, check in (("programs", _check_programs), ("waits", _check_waits)):
            if names := [name for name in chosen if name in groups[group]]:
                failures += check(names, setups, options)
    if failures:
        sys.exit("\n  ".join(["\nOver the limit:", *failures]))


if __name__ == "__main__":
    main()
