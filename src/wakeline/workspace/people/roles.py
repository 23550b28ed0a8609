"""The roles, and someone who has one."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

Role = Literal["viewer", "operator", "editor", "admin"]
# Below the roles stand the public, and a token that only reads layers.
Rank = Literal["anyone", "reader", Role]
Credential = Literal["none", "main_token", "read_token", "password", "sign_on"]

RANKS: tuple[Rank, ...] = get_args(Rank)


@dataclass(frozen=True)
class Caller:
    name: str
    role: Rank
    how: Credential
    expires: datetime | None = None
    # The only layers that it may read, if it has a scope.
    layers: tuple[str, ...] | None = None
    # Whether it is a read token for `/metrics`, in place of layers.
    is_for_metrics: bool = False

    def has(self, role: Rank) -> bool:
        """Or one above it."""
        return RANKS.index(self.role) >= RANKS.index(role)

    def may_read(self, layer: str) -> bool:
        """Even if the layer is private."""
        return self.has("reader") and (self.layers is None or layer in self.layers)


ANYONE = Caller("", "anyone", "none")
MAIN = Caller("main token", "admin", "main_token")
