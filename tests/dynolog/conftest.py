import pytest

from tests.dynolog.peers import Dyno


@pytest.fixture
def dyno(lab):
    return Dyno(lab)
