"""`optstep`, but each step over 1 MiB blocks during its computation until the FIFO in $GATE is opened and closed."""

import os
from pathlib import Path

from optstep.tensors.layout import GRADIENT
from optstep_server.cli import main
from optstep_server.engine.pending_update import PendingUpdate


def add_gate(finish):
    def wait_and_finish(update):
        if GRADIENT in update.request.layout.roles and update.request.layout.nbytes > 2**20:
            Path(os.environ["GATE"]).read_bytes()
        return finish(update)

    return wait_and_finish


if __name__ == "__main__":
    PendingUpdate.finish = add_gate(PendingUpdate.finish)
    main()
