"""Does the job that the server sends, and tells it how that ended."""

import logging
import signal
import sys
from multiprocessing.connection import Connection

from wakeline.analytic.definition import Definition
from wakeline.analytic.plan import Plan
from wakeline.analytic.reporting import reporting
from wakeline.analytic.running import run
from wakeline.core.errors import ConfigError, WakelineError, unexpected
from wakeline.engine.outcome import Counts
from wakeline.workspace.messages import Ended
from wakeline.workspace.status import CountsStatus, Problem
from wakeline.workspace.worker.link import Link
from wakeline.workspace.worker.live import run_live
from wakeline.workspace.worker.speaking import Labelled, Warnings


def do_job(pipe: Connection) -> None:
    link = Link(pipe)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sys.stderr = Labelled(link.job.draft.file.path.stem)
        counts = _do(link)
        ended = Ended(CountsStatus.of(counts) if counts else None)
    except KeyboardInterrupt:
        ended = Ended(problem=Problem(message="It was stopped."))
    except WakelineError as error:
        ended = Ended(problem=Problem.of(error), is_invalid=isinstance(error, ConfigError))
    except BaseException as error:
        ended = Ended(problem=Problem(message=unexpected(error)))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    link.tell(ended)


def _do(link: Link) -> Counts | None:
    job = link.job
    definition = Definition(job.draft)
    logging.getLogger("wakeline").addHandler(Warnings(link, definition.variables.mask))
    if job.run:
        return run(job.draft, at=job.run.scheduled, rerun=job.run.is_rerun, fresh=job.fresh)
    with reporting(definition) as reporter:
        if definition.is_live:
            return run_live(link, definition, reporter)
        Plan(definition).graph({})
    return None
