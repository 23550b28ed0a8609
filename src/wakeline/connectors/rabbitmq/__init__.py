"""The `rabbitmq` feed and output."""

import re
from contextlib import closing
from typing import Self

from pydantic import Field, model_validator

from wakeline.connectors.brokers import TRACK_PLACE, check_track_place
from wakeline.connectors.rabbitmq.options import Name, RabbitmqOptions
from wakeline.plugin import (
    Appender,
    Delivery,
    Inbox,
    OneOrMore,
    Output,
    PositiveDuration,
    ReceivingFeed,
    Schema,
    quantity,
    require,
)


class RabbitmqFeed(RabbitmqOptions, ReceivingFeed):
    """Reads a RabbitMQ queue, which keeps what arrives while the feed is away.

    ```yaml
    feeds:
      vans:
        type: rabbitmq
        url: amqps://broker.example.com/fleet
        exchange: positions
        routing_keys: vans.*
        username: wakeline
        password: ${RABBITMQ_PASSWORD}
    ```
    """

    kind = "rabbitmq"
    display_name = "RabbitMQ"
    open_to_api = True

    queue: Name | None = Field(default=None, min_length=1)
    """The queue to read, which no other client may read. With an `exchange`, it is made if need
    be, and by default the feed has one of its own."""
    exchange: Name | None = Field(default=None, min_length=1)
    """An exchange that exists, to bind the queue to."""
    routing_keys: OneOrMore[Name] = Field(default=("#",), min_length=1)
    """The key or keys to bind with. On a topic exchange, `*` stands for one word and `#` for any
    number. A direct exchange needs each key in full."""
    key_field: str | None = Field(default=None, min_length=1)
    """A name for the text field that gets each message's routing key."""
    queue_expiry: PositiveDuration = quantity("7 d")
    """How long the broker keeps the feed's own queue while the feed is away. It is set when the
    queue is made."""

    @model_validator(mode="after")
    def _has_something_to_read(self) -> Self:
        if not (self.queue or self.exchange):
            raise ValueError("Name a 'queue' to read, or an 'exchange' to bind one to.")
        if self.routing_keys != ("#",) and not self.exchange:
            raise ValueError("'routing_keys' need their 'exchange'.")
        return self

    @property
    def attached_fields(self) -> list[str]:
        return [self.key_field] if self.key_field else []

    def receive(self, inbox: Inbox) -> None:
        require("pika", "rabbitmq", "A rabbitmq feed")
        from wakeline.connectors.rabbitmq.consumer import Consumer

        consumer = Consumer(
            self,
            inbox,
            queue=self.queue,
            bindings=[(self.exchange, key) for key in self.routing_keys] if self.exchange else [],
            key_field=self.key_field,
            queue_expiry=self.queue_expiry,
        )
        with closing(consumer):
            consumer.run()


class RabbitmqOutput(RabbitmqOptions, Output):
    """Publishes each row as a persistent JSON message, and waits until RabbitMQ confirms it.

    ```yaml
    outputs:
      alerts: {type: rabbitmq, url: "amqp://broker.example.com", queue: alerts}
    ```
    """

    kind = "rabbitmq"
    display_name = "RabbitMQ"
    open_to_api = True
    at_least_once = True

    queue: Name | None = Field(default=None, min_length=1)
    """A queue that exists, to publish straight to."""
    exchange: Name | None = Field(default=None, min_length=1)
    """An exchange that exists, to publish to in place of a `queue`."""
    routing_key: Name = ""
    """The key to publish to the exchange with. `{track}` stands for the row's track id, with `.`,
    `*`, `#` and `%` written as in a URL."""

    @model_validator(mode="after")
    def _has_one_destination(self) -> Self:
        if bool(self.queue) == bool(self.exchange):
            raise ValueError("Name either a 'queue' or an 'exchange' to publish to.")
        if self.routing_key and not self.exchange:
            raise ValueError("A 'routing_key' needs its 'exchange'.")
        if re.search("[{}]", self.routing_key.replace(TRACK_PLACE, "")):
            raise ValueError(f"Only {TRACK_PLACE} can stand in a 'routing_key'.")
        return self

    def check(self, schema: Schema, *, live: bool) -> None:
        super().check(schema, live=live)
        require("pika", "rabbitmq", "A rabbitmq output")
        check_track_place(self.routing_key, "routing_key", schema)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        from wakeline.connectors.rabbitmq.publisher import Publisher

        return Publisher(self, schema, self.exchange or "", self.queue or self.routing_key)
