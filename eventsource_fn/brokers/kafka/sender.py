"""Produce records, confirmed by all in-sync replicas."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaProducer
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError, MessageSizeTooLargeError

from ...app.errors import BrokerError, ConfigurationError
from ...codec.encoding import Message
from ...codec.limits import MAX_BYTES
from ...engine.values import Cause, Delivery
from ..address import TLS_OPTIONS, Address
from ..port import CONNECT_TIMEOUT, SEND_TIMEOUT, DeadLetterWriter, Sender, Settings
from . import wire

TIMING_OPTIONS = ("session_timeout_ms", "max_poll_interval_ms")

_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


class KafkaSender(Sender, DeadLetterWriter):
    system = "kafka"

    def __init__(self, settings: Settings) -> None:
        self.address = settings.address
        self.names = wire.Names(settings)
        self.destination = self.names.sources[0]
        self.security = _security(settings.address)
        self._producer: Any = None
        self._lock = asyncio.Lock()

    async def connect(self) -> None:
        await self.partitions_of(self.destination)

    async def send(self, messages: Sequence[Message]) -> None:
        await self.produce(self.destination, [wire.record_of(message) for message in messages])

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        await self.partitions_of(self.names.dlq)
        with self.address.failing_to(f"write to {self.names.dlq} on"):
            *larger, smallest = wire.dead_letter_records(delivery, cause, self.names.group)
            for record in larger:
                with suppress(MessageSizeTooLargeError):
                    return await self._produce(self.names.dlq, [record])
            await self._produce(self.names.dlq, [smallest])

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await stop(producer)

    async def produce(
        self, topic: str, records: Sequence[wire.Record], partition: int | None = None
    ) -> None:
        await self.partitions_of(topic)
        with self.address.failing_to(f"publish to {topic} on"):
            await self._produce(topic, records, partition)

    async def partitions_of(self, topic: str) -> set[int]:
        producer = await self._started()
        with self.address.failing_to(f"look up the topic {topic} on"):
            with suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    return set(await producer.partitions_for(topic))
            await self._reach_any_host()
        raise BrokerError(
            f"the topic {topic} does not exist on {self.address}, and the cluster did not create "
            f"it: run kafka-topics --create --topic {topic}"
        )

    async def _produce(
        self, topic: str, records: Sequence[wire.Record], partition: int | None = None
    ) -> None:
        producer = await self._started()
        async with asyncio.timeout(SEND_TIMEOUT):
            # `send` only queues; the future that it returns is the confirmation.
            queued = [
                await producer.send(topic, r.value, r.key, partition, headers=list(r.headers))
                for r in records
            ]
            for result in await asyncio.gather(*queued, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result

    async def _started(self) -> Any:
        async with self._lock:
            if self._producer is None:
                # No idempotence: it needs a further ACL, and ends the producer on some errors.
                # aiokafka keeps order without it, sending one batch per partition at a time.
                producer = AIOKafkaProducer(
                    bootstrap_servers=self.address.host.split(","),
                    acks="all",
                    compression_type="gzip",
                    max_request_size=MAX_BYTES,  # The broker's own limit applies.
                    request_timeout_ms=int(SEND_TIMEOUT * 1000),
                    **self.security,
                )
                await self.start(producer)
                self._producer = producer
            return self._producer

    async def start(self, client: Any) -> None:
        with self.address.failing_to("connect to"):
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT * len(self.address.host.split(","))):
                    await client.start()
            except BaseException as error:
                await stop(client)
                if isinstance(error, KafkaConnectionError):
                    await self._reach_any_host()
                raise

    async def _reach_any_host(self) -> None:
        """Raises the cause, such as a wrong password, that aiokafka's clients only log."""
        hosts = collect_hosts(self.address.host, randomize=False)
        for index, (host, port, _) in enumerate(hosts, 1):
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    (await create_conn(host, port, **self.security)).close()
                return
            except Exception:
                if index == len(hosts):
                    raise


async def stop(client: Any) -> None:
    with suppress(Exception):
        await asyncio.wait_for(client.stop(), CONNECT_TIMEOUT)


def _security(address: Address) -> dict[str, Any]:
    address.allow_only("mechanism", *TLS_OPTIONS, *TIMING_OPTIONS)
    for host in address.host.split(","):
        Address(f"{address.scheme}://{host}").client_url()
    tls = address.tls("kafkas")
    protocol = "SSL" if tls else "PLAINTEXT"
    if not address.user:
        return {"security_protocol": protocol, "ssl_context": tls}
    mechanism = address.options.get("mechanism", "PLAIN").upper()
    if mechanism not in _MECHANISMS:
        raise ConfigurationError(
            f"the mechanism of {address} must be one of {', '.join(_MECHANISMS)}"
        )
    return {
        "security_protocol": f"SASL_{protocol}",
        "ssl_context": tls,
        "sasl_mechanism": mechanism,
        "sasl_plain_username": address.user,
        "sasl_plain_password": address.password,
    }
