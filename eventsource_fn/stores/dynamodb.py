"""Dedupe records as DynamoDB items: the key `id`, a `holder` and the TTL `expires_at`."""

from __future__ import annotations

import math
import time
from typing import Any

from botocore.exceptions import ClientError

from ..brokers.address import Address
from ..brokers.aws.client import Client
from ..engine.dedupe import Status

_DONE = "done"


class DynamoDBStore:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._client = Client("dynamodb", address)
        self._table = address.location

    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        # DynamoDB deletes expired items only within days, so the condition checks the time.
        refusal = await self._write(
            "put_item",
            Item=_item(key, token, seconds),
            ConditionExpression="attribute_not_exists(id) OR expires_at < :now OR holder = :token",
            ExpressionAttributeValues={":now": {"N": f"{time.time():.3f}"}, ":token": {"S": token}},
            ReturnValuesOnConditionCheckFailure="ALL_OLD",
        )
        if refusal is None:
            return Status.CLAIMED
        item = refusal.get("Item", {})
        if item.get("holder") != {"S": _DONE}:
            return Status.BUSY
        return str(item["fingerprint"]["S"]) if "fingerprint" in item else Status.DONE

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None:
        added = {"fingerprint": {"S": fingerprint}} if fingerprint else {}
        await self._write("put_item", Item=_item(key, _DONE, seconds) | added)

    async def release(self, key: str, token: str) -> None:
        await self._write(
            "delete_item",
            Key={"id": {"S": key}},
            ConditionExpression="holder = :token",
            ExpressionAttributeValues={":token": {"S": token}},
        )

    async def close(self) -> None:
        self._client.close()

    async def _write(self, operation: str, **parameters: Any) -> dict[str, Any] | None:
        """DynamoDB's answer if the condition did not hold."""
        with self._address.failing_to("use the dedupe table"):
            try:
                await self._client.call(operation, TableName=self._table, **parameters)
            except ClientError as error:
                if error.response["Error"]["Code"] != "ConditionalCheckFailedException":
                    raise
                return dict(error.response)
        return None


def _item(key: str, holder: str, seconds: float) -> dict[str, Any]:
    expires_at = str(math.ceil(time.time() + seconds))
    return {"id": {"S": key}, "holder": {"S": holder}, "expires_at": {"N": expires_at}}
