"""Time a Lambda contestant: its import and first batch, or else the batches after that."""

import importlib
import json
import sys
import time
import types

name, path, repeats = sys.argv[1], sys.argv[2], int(sys.argv[3])
with open(path) as file:
    payload = json.load(file)
context = types.SimpleNamespace(aws_request_id="1", get_remaining_time_in_millis=lambda: 30_000)

started = time.perf_counter()
module = importlib.import_module(f"benchmarks.contestants.{name}")
assert module.handler(payload, context) == {"batchItemFailures": []}
times = [] if repeats else [time.perf_counter() - started]
for _ in range(repeats):
    started = time.perf_counter()
    module.handler(payload, context)
    times.append(time.perf_counter() - started)
print(json.dumps({"seconds": sorted(times)[len(times) // 2], "handled": len(module.seen)}))
