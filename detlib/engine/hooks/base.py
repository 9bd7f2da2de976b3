"""The points at which a hook sees a run."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from detlib.engine.run import Run


class Hook:
    """Override what you need. Every process calls every hook; `run.is_main` tells them apart."""

    def before_train(self, run: "Run") -> None:
        """Once, after the model, and any state of this hook, has been loaded."""

    def within_update(self, run: "Run", skipped: Tensor) -> None:
        """Right after the optimizer, inside its CUDA graph: only change tensors in place."""

    def after_step(self, run: "Run") -> None:
        """After each step. `run.iteration` counts it."""

    def after_log(self, run: "Run", metrics: dict[str, Any]) -> None:
        """Every `SOLVER.LOG_PERIOD` steps, with the row that goes into `metrics.jsonl`."""

    def after_validation(self, run: "Run", scores: dict[str, dict[str, Any]]) -> None:
        """With the metrics by dataset name. `run.score` is the one number that ranks them."""

    def after_train(self, run: "Run") -> None:
        """Once, however the run has ended."""

    def tested_weights(self) -> dict[str, Tensor]:
        """Entries of the state dict to validate and save in place of the model's own."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for each checkpoint, which a resumed run hands back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `before_train`, if the checkpoint holds a state of this hook."""
