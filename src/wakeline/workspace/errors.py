"""What a workspace cannot do as it is asked."""

from wakeline.core.errors import ConfigError


class NoSuchItemError(ConfigError):
    pass


class ConflictError(ConfigError):
    """The request is sound, but not for the item as it is now."""
