"""The `mqtt` feed and output."""

from contextlib import closing
from typing import Annotated, Self

from pydantic import AfterValidator, ByteSize, Field

from wakeline.connectors.brokers import check_track_place
from wakeline.connectors.mqtt.options import MqttOptions, checked_filter, checked_template, names_in
from wakeline.plugin import (
    Appender,
    Delivery,
    Identity,
    Inbox,
    OneOrMore,
    Output,
    PositiveDuration,
    ReceivingFeed,
    Schema,
    quantity,
    require,
)


class MqttFeed(MqttOptions, ReceivingFeed):
    """Subscribes to MQTT topics at QoS 1. The broker keeps what arrives while the feed is away.

    ```yaml
    feeds:
      vans:
        type: mqtt
        url: mqtts://broker.example.com
        topics: fleet/{van}/position
        track: van
        username: wakeline
        password: ${MQTT_PASSWORD}
    ```
    """

    kind = "mqtt"
    display_name = "MQTT"
    open_to_api = True

    topics: OneOrMore[Annotated[str, AfterValidator(checked_filter)]] = Field(min_length=1)
    """The topic or topics to read. `+` stands for one level and `#` for all that follow. A name
    in braces stands for one level too, and makes it a text field."""
    client_id: Identity[str | None] = Field(default=None, min_length=1, max_length=1000)
    """Names the session on the broker, and no other client may use it. By default the feed has
    one of its own."""
    session_expiry: PositiveDuration = quantity("7 d")
    """How long the broker keeps messages for a feed that is away. It may grant less, and with
    MQTT 3.1.1 it alone decides."""

    @property
    def attached_fields(self) -> list[str]:
        return names_in(self.topics)

    def for_sampling(self) -> Self:
        # What a topic already holds shows its fields without waiting for more.
        return self.model_copy(update={"start": "earliest"})

    def receive(self, inbox: Inbox) -> None:
        require("paho", "mqtt", "An mqtt feed")
        from wakeline.connectors.mqtt.client import Subscriber

        subscriber = Subscriber(
            self,
            inbox,
            topics=self.topics,
            client_id=self.client_id,
            session_expiry=self.session_expiry,
            from_earliest=self.start == "earliest",
        )
        with closing(subscriber):
            subscriber.run()


class MqttOutput(MqttOptions, Output):
    """Publishes each row as a JSON message at QoS 1.

    ```yaml
    outputs:
      alerts: {type: mqtt, url: "mqtt://broker.example.com", topic: "alerts/{track}"}
    ```
    """

    kind = "mqtt"
    display_name = "MQTT"
    open_to_api = True
    at_least_once = True

    topic: Annotated[str, AfterValidator(checked_template)]
    """The topic to publish to. `{track}` stands for the row's track id, with `/`, `+`, `#` and
    `%` written as in a URL."""
    retain: bool = False
    """Whether the broker keeps each topic's latest message for those who subscribe later. A
    correction of an earlier message does not take its place."""
    max_message: ByteSize = Field(default=quantity("256 MB"), gt=0, le=268_435_455)
    """A row whose message would be larger is set aside. Set it for a broker that has a limit and
    does not announce it, since such a broker just hangs up."""
    client_id: Identity[str | None] = Field(default=None, min_length=1, max_length=1000)
    """What the output is called on the broker, and no other client may use it. By default it has
    a name of its own."""

    def check(self, schema: Schema, *, live: bool) -> None:
        super().check(schema, live=live)
        require("paho", "mqtt", "An mqtt output")
        check_track_place(self.topic, "topic", schema)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        from wakeline.connectors.mqtt.client import Publisher

        return Publisher(
            self,
            schema,
            topic=self.topic,
            client_id=self.client_id,
            retain=self.retain,
            max_message=self.max_message,
        )
