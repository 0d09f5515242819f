"""A request handler calls a synchronous client on the event loop, so every other request waits."""

import asyncio
import json
import sys
import time

EXPECTED = {"kinds": ["blocked-loop"], "functions": ["lookup_plan", "handle"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


class Billing:
    def lookup_plan(self, user):
        time.sleep(0.02)  # the vendor's client, and its round trip
        return "pro" if user % 3 else "free"


def render(user, plan):
    return json.dumps([{"user": user, "plan": plan, "item": n} for n in range(1500)])


async def handle(billing, user):
    await asyncio.sleep(0.01)
    if FIXED:
        plan = await asyncio.to_thread(billing.lookup_plan, user)
    else:
        plan = billing.lookup_plan(user)
    return len(render(user, plan))


async def session(billing, first):
    return [await handle(billing, user) for user in range(first, first + 18)]


async def main():
    probe = await asyncio.create_subprocess_exec(sys.executable, "-c", "import json")
    assert await probe.wait() == 0
    billing = Billing()
    pages = await asyncio.gather(*(session(billing, n * 100) for n in range(6)))
    assert all(map(all, pages))


if __name__ == "__main__":
    asyncio.run(main())
