import pytest

from tests.support.shims import Web


@pytest.fixture(scope="session")
def gcp(tmp_path_factory):
    with Web("gcp", tmp_path_factory.mktemp("gcp")) as server:
        yield server


@pytest.fixture(scope="session")
def asgi(tmp_path_factory):
    with Web("asgi", tmp_path_factory.mktemp("asgi")) as server:
        yield server


@pytest.fixture(params=["gcp", "asgi"])
def web(request):
    return request.getfixturevalue(request.param)
