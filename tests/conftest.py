import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.buses import Bus, EmulatedBus, SqsBus, unique
from tests.support.kafka_mock import KafkaMock, let_followers_sync_first

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

EMULATORS = ("pubsub", "pubsub_server", "firestore", "firestore_server", "azuretable", "azurite")
REAL_KAFKA = os.environ.get("EVENTSOURCE_FN_TEST_KAFKA")

# Whatever this shell is set up for, no test may reach an account or a broker of the user's.
THEIRS = (
    *("AWS_", "AZURE_", "AzureWebJobs", "GOOGLE_", "EVENTSOURCE_FN_", "OTEL_"),
    *("K_SINK", "APP_API_TOKEN"),
)
for name in [name for name in os.environ if name.startswith(THEIRS)]:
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
    PUBSUB_EMULATOR_HOST=f"{servers.HOST}:{servers.free_port()}",
    FIRESTORE_EMULATOR_HOST=f"{servers.HOST}:{servers.free_port()}",
    NO_GCE_CHECK="true",
    CLOUDSDK_CONFIG=os.devnull,
    GRPC_ENABLE_FORK_SUPPORT="0",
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


@pytest.fixture(scope="session")
def pubsub_server(tmp_path_factory):
    with servers.google_emulator("pubsub", tmp_path_factory.mktemp("pubsub")) as server:
        os.environ["PUBSUB_EMULATOR_HOST"] = server.address
        yield server


@pytest.fixture(scope="session")
def firestore_server(tmp_path_factory):
    with servers.google_emulator("firestore", tmp_path_factory.mktemp("firestore")) as server:
        os.environ["FIRESTORE_EMULATOR_HOST"] = server.address
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """Its connection string, which is also in the setting that a function app has."""
    folder = tmp_path_factory.mktemp("azurite")
    with servers.azurite("queue", folder) as queues, servers.azurite("table", folder) as tables:
        text = f"AccountName=dummy;AccountKey=ZHVtbXk=;{queues.endpoint};{tables.endpoint}"
        os.environ["AzureWebJobsStorage"] = text  # noqa: SIM112
        yield text


@pytest.fixture
def make_bus(request):
    def make(name):
        if name.startswith("emulated-"):
            return EmulatedBus(name.removeprefix("emulated-"))
        if name in ("sqs", "fifo"):
            request.getfixturevalue("moto")
            return SqsBus(name)
        if name == "pubsub":
            request.getfixturevalue("pubsub_server")
            return Bus(name, f"pubsub://test/{unique()}")
        if name == "kafka":
            mock = None if REAL_KAFKA else request.getfixturevalue("kafka_mock")
            return Bus(name, REAL_KAFKA or f"{mock.url}?session_timeout_ms=3000")
        return Bus(name, request.getfixturevalue(f"{name}_server").url)

    return make


@pytest.fixture
def bus(request, make_bus):
    """Parametrize it indirectly, with a broker's name or `emulated-` and the name."""
    return make_bus(request.param)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Whatever needs one of Google's or Microsoft's emulators is a slow test."""
    for item in items:
        values = getattr(getattr(item, "callspec", None), "params", {}).values()
        named = [*item.fixturenames, *(it for it in values if isinstance(it, str))]
        if any(it in EMULATORS for it in named):
            item.add_marker(pytest.mark.slow)
