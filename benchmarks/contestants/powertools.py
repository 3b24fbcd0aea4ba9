"""Only the body goes through pydantic, which is faster than a model of the whole record."""

import os
import time

from aws_lambda_powertools.utilities import batch

from .model import Billed, Order

seen = []


def plain(record):
    seen.append(Order.model_validate_json(record.body).quantity)


def waits(record):
    event = Order.model_validate_json(record.body)
    time.sleep(0.005)
    seen.append(event.quantity)


async def coroutine(record):
    seen.append(Order.model_validate_json(record.body).quantity)


def real(record):
    bill(order=Order.model_validate_json(record.body))


function = {"plain": plain, "waits": waits, "async": coroutine, "real": real}[os.environ["STYLE"]]
if function is real:
    import boto3
    from aws_lambda_powertools.utilities import idempotency

    bus = boto3.client("events")
    config = idempotency.IdempotencyConfig(event_key_jmespath="event_id")
    table = idempotency.DynamoDBPersistenceLayer(table_name="dedupe")

    @idempotency.idempotent_function(
        data_keyword_argument="order", config=config, persistence_store=table
    )
    def bill(order):
        detail = Billed(order_id=order.order_id, total=order.total).model_dump_json()
        entry = {"EventBusName": "bus", "Source": "bench", "DetailType": "Billed", "Detail": detail}
        bus.put_events(Entries=[entry])
        seen.append(order.quantity)


if function is coroutine:
    processor, process = (
        batch.AsyncBatchProcessor(batch.EventType.SQS),
        batch.async_process_partial_response,
    )
else:
    processor, process = batch.BatchProcessor(batch.EventType.SQS), batch.process_partial_response


def handler(event, context):
    if function is real:
        config.register_lambda_context(context)
    return process(event, function, processor, context)
