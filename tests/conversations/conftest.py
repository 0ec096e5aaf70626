import pytest

from tests.conversations.desk import Bank, Chat


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def chat(world):
    return Chat(world.sp)
