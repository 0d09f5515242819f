"""Healthy: an event loop keeps two CPU-bound child programs running at a time, on even jobs."""

import asyncio
import sys

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

SURVEY = """
import sys

pile = int(sys.argv[1])
loads = sum(n * pile % 11 for n in range(3_000_000))
waves = sum(n % (pile + 2) for n in range(3_000_000))
rust = sum((n ^ pile) & 7 for n in range(3_000_000))
print(loads + waves + rust)
"""


async def survey_pile(slots, pile):
    async with slots:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", SURVEY, str(pile), stdout=asyncio.subprocess.PIPE
        )
        output, _ = await child.communicate()
    return int(output)


async def main():
    slots = asyncio.Semaphore(2)
    print(sum(await asyncio.gather(*(survey_pile(slots, pile) for pile in range(1, 11)))))


if __name__ == "__main__":
    asyncio.run(main())
