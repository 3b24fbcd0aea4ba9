"""Lambda on SQS, beside Powertools."""

import functools
import json
import tempfile

from eventsource_fn.testing import sqs_event

from .contest import medians, result_of, row, start
from .contestants.ours import Order

# The handler, the batch's size, the invocations that are timed, and the target.
WORKS = {
    "cold start, batch of 10": ("plain", 10, 0, 2.5),
    "warm batch of 100, async no-op": ("async", 100, 300, 1.2),
    "warm batch of 10, plain, waits 5 ms": ("waits", 10, 30, 6),
    "warm batch of 100, plain no-op": ("plain", 100, 300, None),
}


def run(rounds):
    for work, (style, size, repeats, target) in WORKS.items():
        with tempfile.NamedTemporaryFile("w") as payload:
            json.dump(sqs_event(*map(Order.numbered, range(size))), payload)
            payload.flush()

            def compete(name, style=style, size=size, repeats=repeats):
                process = start(
                    *("benchmarks.contestants.invoke", name, payload.name, repeats),
                    STYLE=style,
                    EVENTSOURCE_FN_PARTIAL_BATCH="sqs",
                    LAMBDA_TASK_ROOT=".",  # Powertools then keeps its event loop, as on Lambda.
                )
                return result_of(process, size * (repeats + 1))

            names = ("ours_lambda", "powertools")
            found = medians(
                rounds * (1 if repeats else 3), **{n: functools.partial(compete, n) for n in names}
            )
        ours, theirs = (found[name]["seconds"] * 1000 for name in names)
        row(work, f"{ours:.2f} ms", f"Powertools {theirs:.2f} ms", theirs / ours, target)
