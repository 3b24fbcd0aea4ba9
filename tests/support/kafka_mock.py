"""librdkafka's mock cluster, driven through its C API so that tests can make it misbehave."""

import asyncio
import ctypes
from pathlib import Path

from aiokafka.consumer.group_coordinator import GroupCoordinator

from . import missing

PRODUCE = 0
OFFSET_COMMIT = 8
FIND_COORDINATOR = 10
JOIN_GROUP = 11


class KafkaMock:
    """Its broker runs on a native thread of this process."""

    def __init__(self):
        import confluent_kafka

        package = Path(confluent_kafka.__file__).parent
        found = [
            *package.parent.glob("confluent_kafka.libs/librdkafka*"),
            *package.glob(".dylibs/librdkafka*"),
        ]
        self._lib = lib = ctypes.CDLL(str(found[0]) if found else missing("librdkafka"))
        for name in ("conf_new", "new", "mock_cluster_new"):
            getattr(lib, f"rd_kafka_{name}").restype = ctypes.c_void_p
        lib.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        error = ctypes.create_string_buffer(200)
        config = ctypes.c_void_p(lib.rd_kafka_conf_new())
        lib.rd_kafka_conf_set(config, b"log_level", b"0", error, 200)
        self._client = ctypes.c_void_p(lib.rd_kafka_new(0, config, error, 200))
        self._cluster = ctypes.c_void_p(lib.rd_kafka_mock_cluster_new(self._client, 1))
        self.address = self.call("cluster_bootstraps").decode()
        self.url = f"kafka://{self.address}"
        self.call("group_initial_rebalance_delay_ms", 10)

    def call(self, function, *arguments):
        arguments = [each.encode() if isinstance(each, str) else each for each in arguments]
        return getattr(self._lib, f"rd_kafka_mock_{function}")(self._cluster, *arguments)

    def fail_next(self, api_key, *error_codes):
        codes = (ctypes.c_int * len(error_codes))(*error_codes)
        self.call("push_request_errors_array", api_key, ctypes.c_size_t(len(codes)), codes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call("cluster_destroy")
        self._lib.rd_kafka_destroy(self._client)


def let_followers_sync_first():
    """The mock refuses a follower's SyncGroup that arrives after the leader's."""
    assign = GroupCoordinator._perform_assignment

    async def late(self, response):
        if len(response.members) > 1:
            await asyncio.sleep(0.3)
        return await assign(self, response)

    GroupCoordinator._perform_assignment = late
