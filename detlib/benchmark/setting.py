"""One mode and batch size, at which each contender is measured."""

import logging

import torch

from detlib import distributed
from detlib.benchmark import workload
from detlib.benchmark.contender import measure, release_memory
from detlib.benchmark.ours import Ours, Weights
from detlib.benchmark.report import Row
from detlib.benchmark.scaling import measure_scaling
from detlib.benchmark.time_by_stage import break_down, loader_ms
from detlib.benchmark.torchvision_peer import Torchvision
from detlib.config import Config

logger = logging.getLogger(__name__)


class Setting:
    def __init__(
        self,
        cfg: Config,
        weights: Weights,
        images: workload.Selection,
        mode: str,
        size: int,
        graphs: bool,
    ) -> None:
        self.cfg, self.weights, self.mode, self.size = cfg, weights, mode, size
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.loader = workload.make_loader(cfg, images, mode, size, graphs)
        self.batches = workload.resident(self.loader, self.device)
        least = 4 * max(1, self.loader.workers)
        self.loader_ms = loader_ms(workload.make_loader(cfg, images, mode, size, graphs, least))

    def measure(self, dtype: str, peer: bool = False) -> list[Row]:
        """Our row in `dtype`, or the peer's. Empty if it does not fit.

        The main process measures alone first; training is then measured on all of them.
        """
        rows = []
        release_memory(self.device)
        distributed.synchronize()
        torch.manual_seed(self.cfg.SEED)
        try:
            if distributed.is_main_process():
                row = self._peer(dtype) if peer else self._ours(dtype)
                rows.append({"mode": self.mode, "batch_size": self.size, **row})
        except torch.OutOfMemoryError:
            logger.warning("That does not fit in the GPU's memory, and is left out.")
        if (
            distributed.any_rank(bool(rows))
            and distributed.is_active()
            and not peer
            and self.mode == "train"
        ):
            scaling = measure_scaling(
                lambda together: Ours(
                    self.cfg, self.weights, dtype, self.mode, self.size, together
                ),
                self.batches,
                self.device,
                rows[0]["step_ms"] if rows else None,
            )
            for row in rows:
                row["scaling"] = scaling
                row["stages"]["gradient reduction"] = max(0.0, scaling["reduction_ms"])
        return rows

    def _ours(self, dtype: str) -> Row:
        ours = Ours(self.cfg, self.weights, dtype, self.mode, self.size)
        if not ours.strategy.trains:
            ours.calibrate(self.batches)
        row: Row = {"library": "detlib", "dtype": dtype, "observed": ours.observed()}
        row |= measure(ours, self.batches, self.device, self.mode)
        row |= {"graphs": ours.used_graphs(), "loader_ms": self.loader_ms}
        return row | break_down(ours, self.batches, row, self.loader)

    def _peer(self, dtype: str) -> Row:
        peer = Torchvision(self.cfg, self.weights, dtype, self.mode, self.size)
        row = measure(peer, self.batches, self.device, self.mode)
        return {"library": "torchvision", "dtype": dtype, "observed": dtype, **row}
