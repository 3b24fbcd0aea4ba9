"""Tell SQS when a failed or postponed message should come back."""

from __future__ import annotations

import asyncio
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

from ...app.text import describe
from ...concurrency.threads import in_thread
from ...delivery.values import DONE, Outcome, Verdict

log = logging.getLogger("eventsource_fn")

# SQS refuses more than 12 hours from the receive, and an invocation lasts up to 15 minutes.
_LONGEST = 11 * 3600
_LONGEST_CALL = 5.0


class Visibility:
    """Where it fails, the queue's own visibility timeout applies, so nothing is lost."""

    def __init__(self) -> None:
        self._client: Any = None
        # Anywhere else the payload is a sample, and its queue is not ours to call.
        self._is_allowed = "AWS_LAMBDA_RUNTIME_API" in os.environ

    async def set(
        self, records: Sequence[Any], verdicts: Sequence[Verdict], seconds_left: float
    ) -> None:
        if not self._is_allowed or not (entries := _entries(records, verdicts)):
            return
        try:
            async with asyncio.timeout(min(seconds_left / 2, _LONGEST_CALL)):
                await in_thread(self._send, records[0]["eventSourceARN"], entries)
        except Exception as error:
            self._is_allowed = "AccessDenied" not in str(error)
            log.warning(
                "retries wait for the queue's visibility timeout, since "
                "sqs:ChangeMessageVisibility failed: %s",
                describe(error),
            )

    def _send(self, arn: str, entries: list[dict[str, Any]]) -> None:
        from ...brokers.aws.client import new_session

        _, _, _, region, account, name = arn.split(":")
        self._client = self._client or new_session().create_client("sqs", region)
        url = f"{self._client.meta.endpoint_url}/{account}/{name}"
        failed = []
        for at in range(0, len(entries), 10):
            reply = self._client.change_message_visibility_batch(
                QueueUrl=url, Entries=entries[at : at + 10]
            )
            failed += reply.get("Failed", ())
        if failed:
            raise RuntimeError(f"{failed[0].get('Code')}: {failed[0].get('Message')}")


def _entries(records: Sequence[Any], verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
    delays: dict[object, int] = {}  # by FIFO group, which any hidden message of its own blocks
    entries = []
    for record, verdict in zip(records, verdicts, strict=True):
        delivery = verdict.delivery
        place = delivery.id if delivery.key is None else delivery.key
        if verdict.outcome is Outcome.RETRY and verdict.is_timed:
            delays[place] = min(math.ceil(verdict.delay), _LONGEST)
        if verdict.outcome not in DONE and place in delays:
            entries.append(
                {"ReceiptHandle": record["receiptHandle"], "VisibilityTimeout": delays[place]}
            )
    return [{"Id": str(number), **entry} for number, entry in enumerate(entries)]
