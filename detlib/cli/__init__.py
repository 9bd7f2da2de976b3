"""The `detlib` command. The scripts in tools/ call the same `main`."""

import logging
import os
import shlex
import sys
from collections.abc import Sequence

from detlib.cli import commands
from detlib.cli.parser import parse
from detlib.errors import ChangedData, DetlibError, Interrupted, is_out_of_memory
from detlib.utils.files import LOG_FORMAT

_OUT_OF_MEMORY = (
    "Out of memory. In training, raise SOLVER.ACCUMULATE_STEPS, which keeps the batch and the "
    "results. In testing, lower TEST.IMS_PER_BATCH. A 16-bit DTYPE, smaller INPUT sizes and "
    "MODEL.CUDA_GRAPHS False also save memory."
)
_WORKER_DIED = "If the machine ran out of memory, lower DATALOADER.NUM_WORKERS."


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake is one message on stderr."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parse(words)
    logger, handler = logging.getLogger("detlib"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logger.setLevel(logging.INFO)
    if os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ:
        handler.setLevel(logging.WARNING)
    if getattr(arguments, "local_rank", None) is not None:
        os.environ["LOCAL_RANK"] = str(arguments.local_rank)
    logger.addHandler(handler)
    try:
        getattr(commands, arguments.command.replace("-", "_"))(arguments)
    except Interrupted as stop:
        return _fail(str(stop), 128 + stop.signal)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except ChangedData as error:
        command = shlex.join(["detlib", *words, *error.overrides])
        return _fail(f"error: {error.message} To fine-tune it on this data, run:\n  {command}")
    except (DetlibError, OSError) as error:
        return _fail(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return _fail(f"error: {_OUT_OF_MEMORY}")
        if str(error).startswith("DataLoader worker"):
            return _fail(f"error: {str(error).strip()} {_WORKER_DIED}")
        raise
    finally:
        logger.removeHandler(handler)
    return 0


def _fail(message: str, status: int = 1) -> int:
    print(message, file=sys.stderr)
    return status
