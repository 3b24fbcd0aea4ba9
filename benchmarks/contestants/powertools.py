"""Only the body goes through pydantic, which is faster than a model of the whole record."""

import os
import time

from aws_lambda_powertools.utilities import batch

from .model import Order

seen = []


def plain(record):
    seen.append(Order.model_validate_json(record.body).quantity)


def waits(record):
    event = Order.model_validate_json(record.body)
    time.sleep(0.005)
    seen.append(event.quantity)


async def coroutine(record):
    seen.append(Order.model_validate_json(record.body).quantity)


function = {"plain": plain, "waits": waits, "async": coroutine}[os.environ["STYLE"]]
if function is coroutine:
    processor, process = (
        batch.AsyncBatchProcessor(batch.EventType.SQS),
        batch.async_process_partial_response,
    )
else:
    processor, process = batch.BatchProcessor(batch.EventType.SQS), batch.process_partial_response


def handler(event, context):
    return process(event, function, processor, context)
