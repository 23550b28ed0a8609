from contextlib import closing

import pytest

from tests.feeds.support import KEYS, Consumer, Feed, hurry


@pytest.fixture
def consumer(tmp_path, monkeypatch):
    hurry(monkeypatch)
    with closing(Consumer(tmp_path)) as consumer:
        yield consumer


@pytest.fixture
def put(consumer):
    consumer.open(Feed(**KEYS))
    return lambda messages, **options: consumer.stream.inbox.put(messages, **options)
