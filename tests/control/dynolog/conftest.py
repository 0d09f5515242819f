import pytest

from tests.control.dynolog.peers import Dyno


@pytest.fixture
def dyno(lab):
    return Dyno(lab)
