import importlib

import pytest


@pytest.mark.parametrize("library", ["httpcore", "httpcore2"])
def test_a_pool_keeps_all_its_state_in_connections_and_requests(library):
    pool = importlib.import_module(library).AsyncConnectionPool()
    assert [name for name, value in vars(pool).items() if isinstance(value, list | dict | set)] == [
        "_connections",
        "_requests",
    ]
