"""The waking workload: jobs wait for a result from outside, and are given theirs one at a time.

Each `waking_*.py` has an async context manager `contestant(model, place)`. It gives three coroutine
functions: `start(ids)` returns once those jobs wait, `wake(id, text)` gives one its result, which it passes
to `model`, and `finish()` returns once all have ended.
"""

import workload  # isort: skip

import asyncio
import json
import statistics
import time
import uuid

PAUSE = 0.02  # between wakes, so that the end of one job does not delay the next


async def measure(contestant, place, n):
    asked = asyncio.Queue()

    async def model(text):
        asked.put_nowait((text, time.perf_counter()))
        return "done"

    async with contestant(model, place) as (start, wake, finish):
        for count in (1, n):  # the first is a warm-up
            await start(ids := [uuid.uuid4().hex for _ in range(count)])
            waits, cpu = [], time.process_time()
            for id in ids:
                began = time.perf_counter()
                await wake(id, f"result-{id}")
                text, at = await asked.get()
                assert text == f"result-{id}", text
                waits.append(at - began)
                await asyncio.sleep(PAUSE)
            await finish()
            cpu = time.process_time() - cpu
    return {"cpu_ms": round(cpu / n * 1000, 2), "wait_ms": round(statistics.median(waits) * 1000, 2)}


def main(contestant):
    parser = workload.parser()
    parser.add_argument("--postgres", required=True, help="the address of a database to use")
    args = parser.parse_args()
    print(json.dumps(asyncio.run(measure(contestant, args.postgres, args.n))))
