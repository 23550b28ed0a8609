"""Why a request is refused. Each protocol words it in its own way."""

import logging
import re

from starlette.exceptions import HTTPException

from wakeline.core.errors import ConfigError, DamagedFileError, WakelineError, unexpected
from wakeline.core.folders import LAYERS
from wakeline.store.layers import NoSuchLayerError, QueryLimitError

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 600


class RefusalError(Exception):
    def __init__(self, status: int, message: str, esri_code: int | None = None) -> None:
        # It may quote the client, whose text can be long and need not be valid Unicode.
        self.message = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        self.status = status
        self.esri_code = esri_code or status
        super().__init__(self.message)


def refusal_of(error: Exception) -> RefusalError:
    match error:
        case RefusalError():
            return error
        case ConfigError() | QueryLimitError():
            return RefusalError(400, str(error).replace("\n  ", " "))
        case NoSuchLayerError():
            return RefusalError(404, "There is no such layer.")
        case DamagedFileError():
            # The public may be told, but not where the workspace lies.
            return RefusalError(503, re.sub(f"^'.*/(?={LAYERS}/)", "'", error.message))
        case HTTPException():
            return RefusalError(error.status_code, error.detail)
    cause = error.message if isinstance(error, WakelineError) else unexpected(error)
    log.error("A layer could not be served. %s", cause)
    return RefusalError(503, "The layer could not be read. The server's log says why.")
