"""Writes checkpoints on another thread, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from seqloom.config import RunConfig
from seqloom.inference.model_folder import save_model, save_tensors
from seqloom.tasks import TrainedModel
from seqloom.trainer.checkpoint.format import BEST_WEIGHTS, OPTIMIZER_FILES, Checkpoint, Progress, sha256_of
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import EngineState
from seqloom.utils.files import commit, delete, scratch_for


class CheckpointWriter:
    """Each rank writes its own files into a scratch folder, which gets its name once all are on disk."""

    def __init__(self, ranks: Ranks, exit_stack: ExitStack) -> None:
        self._channel = exit_stack.enter_context(closing(ranks.new_channel()))
        self._thread = exit_stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="checkpoint"))
        self._writing: Future[None] | None = None

    def save(
        self,
        folder: Path,
        *,
        config: RunConfig,
        progress: Progress,
        trained: TrainedModel[Any],
        state: EngineState,
        best_average: dict[str, Tensor] | None,
        after_writing: Callable[[], None],
    ) -> None:
        """Starts a write. All ranks call this, and the main one runs `after_writing` once the checkpoint is whole."""
        channel = self._channel

        def write_own_files(scratch: Path) -> dict[str, str]:
            paths = save_model(trained, state.weights, scratch) if channel.is_main else []
            if state.optimizer:
                paths.append(
                    save_tensors(state.optimizer, scratch / f"{OPTIMIZER_FILES}{channel.rank:05d}.safetensors")
                )
            if best_average:
                paths.append(save_tensors(best_average, scratch / BEST_WEIGHTS))
            return {path.name: sha256_of(path) for path in paths}

        def finish(scratch: Path, files_by_rank: list[dict[str, str]]) -> None:
            files = {name: digest for each in files_by_rank for name, digest in each.items()}
            checkpoint = Checkpoint(
                folder=scratch, config=config, progress=progress, engine_scalars=state.scalars, files=files
            )
            checkpoint.write_manifest()
            commit(scratch, folder)
            after_writing()

        self.wait()
        self._writing = self._thread.submit(self._write, folder, write_own_files, finish)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the write in progress, and raises its error if it had one."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def _write(
        self,
        folder: Path,
        write_own_files: Callable[[Path], dict[str, str]],
        finish: Callable[[Path, list[dict[str, str]]], None],
    ) -> None:
        channel = self._channel
        scratch = channel.on_main(partial(scratch_for, folder))
        try:
            files_by_rank = channel.on_each(partial(write_own_files, scratch))
            channel.on_main(partial(finish, scratch, files_by_rank))
        finally:
            if channel.is_main:
                delete(scratch)
