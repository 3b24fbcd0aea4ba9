import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.buses import Bus, EmulatedBus, SqsBus
from tests.support.kafka_mock import KafkaMock, let_followers_sync_first

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

REAL_KAFKA = os.environ.get("EVENTSOURCE_FN_TEST_KAFKA")

# Whatever this shell is set up for, no test may reach an account or a broker of the user's.
for name in [name for name in os.environ if name.startswith(("AWS_", "EVENTSOURCE_FN_", "OTEL_"))]:
    if not name.startswith("EVENTSOURCE_FN_TEST_"):
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL=f"http://{servers.HOST}:{servers.free_port()}",
)
let_followers_sync_first()


@pytest.fixture
def muted(caplog):
    """For errors that are not valid Unicode, which xdist cannot pass on as captured logs."""
    for name in ("handlers", "dead_letters"):
        caplog.set_level("CRITICAL", f"eventsource_fn.{name}")


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return servers.make_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with servers.Redis(tmp_path_factory.mktemp("redis"), "--appendonly", "yes") as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server(tmp_path_factory, certificates):
    with servers.RabbitMQ(tmp_path_factory.mktemp("rabbitmq"), certificates) as server:
        yield server


@pytest.fixture
def kafka_mock():
    with KafkaMock() as mock:
        yield mock


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with servers.Moto(tmp_path_factory.mktemp("moto")) as server:
        os.environ["AWS_ENDPOINT_URL"] = server.url
        yield server


@pytest.fixture
def make_bus(request):
    def make(name):
        if name.startswith("emulated-"):
            return EmulatedBus(name.removeprefix("emulated-"))
        if name in ("sqs", "fifo"):
            request.getfixturevalue("moto")
            return SqsBus(name)
        if name == "kafka":
            mock = None if REAL_KAFKA else request.getfixturevalue("kafka_mock")
            return Bus(name, REAL_KAFKA or f"{mock.url}?session_timeout_ms=3000")
        return Bus(name, request.getfixturevalue(f"{name}_server").url)

    return make


@pytest.fixture
def bus(request, make_bus):
    """Parametrize it indirectly, with a broker's name or `emulated-` and the name."""
    return make_bus(request.param)
