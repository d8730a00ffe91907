"""Whether a candidate computes what plain fp32 does.

Each parameter's gradient is judged with random weights, where rounding leaves bf16 1 to 2% off and a faulty kernel is
off by about the gradient's whole size. Trained weights cannot serve for that: on some sentences, rounding alone moves
a gradient of `t5-small` by its whole size. They are judged by the loss, and by the median parameter.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

SKETCH_SIZE = 509  # a prime, so that no width of a matrix lines up with it

_GRADIENT_TOLERANCE = {"fp32": 0.02, "fp16": 0.05, "bf16": 0.15}
_TRAINED_GRADIENT_TOLERANCE = 0.5
_LOSS_TOLERANCE = {"fp32": 0.001, "fp16": 0.02, "bf16": 0.02}
_NORM_TOLERANCE = 0.2
_NOISE_FLOOR = 0.1  # of the median gradient's norm. Far smaller gradients are mostly rounding


@dataclass(frozen=True)
class Fingerprint:
    """One update, on one rank."""

    loss: float
    names: list[str]
    gradients: NDArray[np.float32]  # [parameters, SKETCH_SIZE], before the all-reduce
    grad_norm: float  # after it
    step_norm: float  # of the optimizer's change to the weights
    fresh_dropout: bool  # the same batch had other masks in the next update
    largest_activation: float  # into or out of a linear layer. Only plain fp32 measures it
    seconds: float  # for all of this, but for building the model
    trained: "Fingerprint | None" = None  # the same with the run's own weights, if they are not random


@dataclass(frozen=True)
class Agreement:
    gradient_error: float  # relative, of the worst parameter, with random weights
    problem: str | None


def sketch(values: Tensor) -> Tensor:
    """[SKETCH_SIZE] sums, which keep the relative distance between two tensors of any size."""
    flat = values.detach().flatten().to(torch.float32)
    return F.pad(flat, (0, -len(flat) % SKETCH_SIZE)).view(-1, SKETCH_SIZE).sum(0)


def compare(found: Fingerprint, reference: Fingerprint, precision: str) -> Agreement:
    errors = _gradient_errors(found, reference)
    problem = _loss_problem(found, reference, precision) or _update_problem(found, reference, errors, precision)
    if found.trained and reference.trained and not problem:
        problem = _loss_problem(found.trained, reference.trained, precision)
        if not problem and np.median(_gradient_errors(found.trained, reference.trained)) > _TRAINED_GRADIENT_TOLERANCE:
            problem = "wrong gradients"
        problem = f"{problem}, with the run's weights" if problem else None
    return Agreement(float(errors.max()), problem)


def _gradient_errors(found: Fingerprint, reference: Fingerprint) -> NDArray[np.float32]:
    """Relative, for each parameter."""
    norms = np.linalg.norm(reference.gradients, axis=1)
    distances = np.linalg.norm(found.gradients - reference.gradients, axis=1)
    distances[np.isnan(distances)] = np.inf
    return distances / np.maximum(norms + _NOISE_FLOOR * np.median(norms), np.finfo(np.float32).tiny)


def _loss_problem(found: Fingerprint, reference: Fingerprint, precision: str) -> str | None:
    if not _close(found.loss, reference.loss, _LOSS_TOLERANCE[precision]):
        return f"its loss is {found.loss:.4g}, not {reference.loss:.4g}"
    return None if np.isfinite(found.gradients).all() else "its gradient is not finite"


def _update_problem(
    found: Fingerprint, reference: Fingerprint, errors: NDArray[np.float32], precision: str
) -> str | None:
    if errors.max() > _GRADIENT_TOLERANCE[precision]:
        return f"wrong gradient in {found.names[errors.argmax()]}"
    if not _close(found.grad_norm, reference.grad_norm, _NORM_TOLERANCE):
        return f"its gradient's norm over all ranks is {found.grad_norm:.3g}, not {reference.grad_norm:.3g}"
    if not _close(found.step_norm, reference.step_norm, _NORM_TOLERANCE):
        return f"its optimizer moves the weights by {found.step_norm:.3g}, not {reference.step_norm:.3g}"
    if reference.fresh_dropout and not found.fresh_dropout:
        return "it repeats its dropout masks"
    return None


def _close(found: float, reference: float, tolerance: float) -> bool:
    return abs(found - reference) <= tolerance * abs(reference)
