"""The `http` feed, and the listener that its rows are pushed to."""

from wakeline.connectors.http.feed import HttpFeed
from wakeline.connectors.http.listener import Listener, bound, listening, url_of

__all__ = ["HttpFeed", "Listener", "bound", "listening", "url_of"]
