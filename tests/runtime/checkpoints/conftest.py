"""Each test that takes `location` or `saver` runs on SQLite and on Postgres."""

import os
import uuid

import pytest

import kit


@pytest.fixture
def postgres():
    """A URL whose tables go into a schema of their own."""
    url = os.environ.get("KIT_TEST_POSTGRES")
    if not url:
        pytest.skip("no Postgres server: export KIT_TEST_POSTGRES=$(.ci/postgres)")
    import psycopg

    schema = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        yield f"{url}{'&' if '?' in url else '?'}options=-csearch_path%3D{schema}&application_name={schema}"
        connection.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return str(tmp_path / "threads.db") if request.param == "sqlite" else request.getfixturevalue("postgres")


@pytest.fixture
def saver(location):
    with kit.checkpointer(location) as saver:
        yield saver
