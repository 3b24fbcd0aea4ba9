"""What every worker's handler calls. The clock runs from the first event to the last."""

import json
import os
import time

COUNT = int(os.environ.get("COUNT", 0))
STYLE = os.environ.get("STYLE")

seen = set()
latencies = []
started = 0.0


def handled(event):
    global started
    if not seen:
        started = time.perf_counter()
        print("started", flush=True)
    if STYLE == "paced":
        latencies.append(time.time() - event.occurred_at.timestamp())
    seen.add(event.quantity)
    if len(seen) == COUNT:
        seconds = time.perf_counter() - started
        with open("/proc/self/status") as status:
            peak_kb = int(status.read().partition("VmHWM:")[2].split()[0])
        latency = sorted(latencies)[len(latencies) // 2] if latencies else 0
        result = {"seconds": seconds, "peak_mb": peak_kb / 1000, "latency_ms": latency * 1000}
        print(json.dumps(result | {"handled": len(seen)}), flush=True)
        os._exit(0)
