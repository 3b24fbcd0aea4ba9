import pytest

from tests.support.independence import Spy


@pytest.fixture(autouse=True)
def quiet_and_no_thread_left_hanging(muted):
    yield
    Spy.release_all()
