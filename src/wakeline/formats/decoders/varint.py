"""Numbers of seven bits a byte, as Protocol Buffers, Thrift and MQTT write them."""


class CutOffError(ValueError):
    """The data ends within the number."""


def varint(data: bytes, at: int, most_bytes: int = 10) -> tuple[int, int]:
    """The number, and where it ends. Raises ValueError."""
    number = 0
    for count, byte in enumerate(data[at : at + most_bytes]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, at + count + 1
    raise (CutOffError if len(data) < at + most_bytes else ValueError)("a number has no end.")
