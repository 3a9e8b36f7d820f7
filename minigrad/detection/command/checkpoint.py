"""The checkpoint file: a model file that also holds the optimizer, the random streams and the options."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minigrad import cuda, serializers

from ..errors import UserError, short_list
from ..model.network import MaskRCNN, load_model
from ..training.trainer import Trainer
from .outputs import writing

# A run of format 1 split its data by other rules, and resumes under those. It stored no data options.
FORMAT_VERSION = 2
# The key under which the file holds `Options.data_flags`.
DATA_FLAGS_KEY = "said"


class Checkpoint(NamedTuple):
    model: MaskRCNN
    optimizer: bytes
    state: dict[str, Any]

    def restore(self, trainer: Trainer) -> None:
        """Load the saved state into a new trainer of `self.model`."""
        serializers.load_npz(io.BytesIO(self.optimizer), trainer.optimizer)
        for stream, state in zip(trainer.streams, self.state["streams"][trainer.ranks.rank]):
            stream.bit_generator.state = state
        trainer.history, trainer.seconds = self.state["history"], self.state["seconds"]


def save(file: Path, trainer: Trainer, run: dict[str, Any]) -> None:
    """Write a checkpoint. Every rank calls this, and rank 0 writes. `run` holds the run's options."""
    ranks = trainer.ranks
    streams = ranks.all_gather([stream.bit_generator.state for stream in trainer.streams])
    with ranks.shared_errors():
        if ranks.rank == 0:
            _check_finite(trainer)
            state = {"format": FORMAT_VERSION, "run": run, "streams": streams}
            with writing(file) as stream:
                serializers.save_npz(stream, trainer.model, compression=False)
                with zipfile.ZipFile(stream, "a") as archive:
                    progress = {"history": trainer.history, "seconds": trainer.seconds}
                    archive.writestr("state.json", json.dumps(state | progress))
                    with archive.open("optimizer.npz", "w", force_zip64=True) as entry:
                        serializers.save_npz(entry, trainer.optimizer, compression=False)


def load(file: Path, content: bytes) -> Checkpoint:
    """The checkpoint in `content`, the bytes of `file`. Only rank 0 may be able to read the file itself."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            state, optimizer = json.loads(archive.read("state.json")), archive.read("optimizer.npz")
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise UserError(f"{file} must be a whole checkpoint, got: {error}") from None
    if state["format"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{file} must be a checkpoint of a format up to {FORMAT_VERSION}, got {state['format']}"
        )
    state["run"] = {DATA_FLAGS_KEY: {}, "first_format": True} | state["run"]
    return Checkpoint(load_model(file, content), optimizer, state)


def _check_finite(trainer: Trainer) -> None:
    """Refuse weights that are not finite, so that they do not replace a good checkpoint."""
    params = trainer.model.namedparams()
    if bad := [path for path, param in params if not np.isfinite(cuda.to_cpu(param.array)).all()]:
        raise UserError(
            f"training diverged, which a lower --lr may prevent: after step {len(trainer.history)}, "
            f"these weights are not finite: {short_list(bad, 3)}"
        )
