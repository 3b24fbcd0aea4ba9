"""Feeds a Storage Queue to a function app through Microsoft's worker library.

The Functions host cannot run here, so this stands in for it: for its polling, and for its protobuf
messages, which are plain objects here. It prints each invocation's status.
"""

import asyncio
import os
import sys
from types import SimpleNamespace as Fields

import azure_functions_runtime as worker
from azure.storage.queue import QueueClient


class Protos:
    class StatusResult(Fields):
        Success, Failure = "success", "failure"

    class BindingInfo(Fields):
        out, inout, undefined = 1, 2, 0

    def __getattr__(self, name):
        return Fields


def request(**fields):
    return Fields(request=Fields(**fields), properties={"host": "127.0.0.1", "protos": Protos()})


def typed(kind, value):
    return Fields(WhichOneof=lambda _: kind, **{kind: value})


def invocation(function, message):
    data = typed("bytes", message.content.encode())
    facts = {"Id": message.id, "DequeueCount": str(message.dequeue_count)}
    return Fields(
        invocation_id=message.id,
        function_id=function.function_id,
        input_data=[Fields(name="message", data=data, WhichOneof=lambda _: "data")],
        trigger_metadata={name: typed("string", value) for name, value in facts.items()},
        trace_context=Fields(trace_parent="", trace_state="", attributes={}),
        retry_context=Fields(retry_count=0, max_retry_count=0, exception=None),
    )


async def main(folder, name):
    sys.path.insert(0, folder)
    init = Fields(capabilities={}, function_app_directory=folder)
    started = await worker.worker_init_request(request(worker_init_request=init))
    assert started.result.status == "success", started.result
    indexed = (await worker.functions_metadata_request(request())).function_metadata_results
    (function,) = [each for each in indexed if each.name == f"storage_{name}"]
    connection = os.environ["AzureWebJobsStorage"]  # noqa: SIM112
    queue = QueueClient.from_connection_string(connection, name, api_version="2025-05-05")
    while message := queue.receive_message():
        call = request(invocation_request=invocation(function, message))
        print(status := (await worker.invocation_request(call)).result.status)
        if status == "success":
            queue.delete_message(message)
        else:
            queue.update_message(message.id, message.pop_receipt, visibility_timeout=0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
