"""The surrogate loss: a scalar whose gradient is minus the mean update of a rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdtorch import rules
from tdtorch._utils.rows import PerRow, apply_weight, mask_terminal_values
from tdtorch._utils.scan import scan_backward


class _One(float):
    """The default ρ of 1, whose product with a tensor in a rule costs no tensor operation."""

    def __mul__(self, other: Any) -> Any:
        return other


_ONE = _One(1.0)


def count_member_rows(value: Tensor, population: bool) -> int:
    """Return the size of the batch that each member averages over."""
    return value.numel() // value.shape[0] if population else value.numel()


def clip_td_error(error: Tensor, huber_delta: float | None) -> Tensor:
    """Return the derivative of the squared or Huber loss at `error`."""
    if huber_delta is None:
        return error
    if isinstance(huber_delta, (str, bool)) or not huber_delta > 0:
        raise ValueError(f"huber_delta must be a positive number or None, got {huber_delta!r}")
    return error.clamp(-huber_delta, huber_delta)


def compute_reported_loss(
    error: Tensor, clipped_error: Tensor, weight: PerRow, row_count: int
) -> Tensor:
    """Compute the mean weighted loss of the TD errors, summed over a population's members."""
    factor = error if clipped_error is error else 2 * error - clipped_error
    return (apply_weight(clipped_error, weight) * factor).sum().mul_(0.5 / row_count)


def attach_surrogate_gradient(
    reported_loss: Tensor, gradients: Sequence[PerRow], predictions: Sequence[Any]
) -> Tensor:
    """Return `reported_loss`, with the given gradient in each prediction."""
    terms = gradients[0] * predictions[0]
    for gradient, prediction in zip(gradients[1:], predictions[1:], strict=True):
        terms = terms + gradient * prediction
    loss = terms.sum()
    loss.detach().copy_(reported_loss)  # a sum's gradient does not depend on its value
    return loss


def compute_surrogate_loss(
    rule: Callable[..., rules.Coefficients],
    rows: Sequence[Any],
    row_count: int,
    huber_delta: float | None,
    continuation: Tensor | None = None,
    emphasis: PerRow = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return the surrogate loss of `rule`, and each row's TD error.

    Args:
        rows: value, next value, reward, discount, ρ, weight and the secondary estimate, which is
            None for a semi-gradient rule.
        continuation: for time-major rows, λ where the next row continues a row, and else 0. The
            rule then bootstraps from v(S_{t+1}) + λ ρ_{t+1} E_{t+1}, where E is the TD error.
        emphasis: a factor on the update that the reported loss does not have.
    """
    value, next_value, reward, discount, rho, weight, secondary = rows
    if secondary is None and isinstance(next_value, Tensor):
        next_value = next_value.detach()
    next_value = mask_terminal_values(next_value, discount)
    predictions = (value,) if secondary is None else (value, next_value, secondary)
    with torch.no_grad():
        error = rules.compute_td_error(value, next_value, reward, discount)
        if continuation is not None:
            next_rho = rho.roll(-1, 0) if isinstance(rho, Tensor) and rho.ndim else rho
            next_error_weight = apply_weight(continuation, next_rho)
            decay = discount * next_error_weight
            error = scan_backward(error, decay)
        clipped_error = clip_td_error(error, huber_delta)
        if not (isinstance(rho, Tensor) or rho != 1 or torch.compiler.is_compiling()):
            rho = _ONE
        coefficients = rule(clipped_error, secondary, discount, rho)
        scale = apply_weight(weight * (-1.0 / row_count), emphasis)
        gradients = [coefficient * scale for coefficient in coefficients[: len(predictions)]]
        if continuation is not None and secondary is not None:
            # The chain rule through the later errors, each of which depends on its own two values.
            offset = (next_error_weight * gradients[1]).flip(0)
            error_gradient = scan_backward(offset, decay.flip(0)).flip(0).roll(1, 0)
            gradients[:2] = gradients[0] - error_gradient, gradients[1] + discount * error_gradient
        reported_loss = compute_reported_loss(error, clipped_error, weight, row_count)
    return attach_surrogate_gradient(reported_loss, gradients, predictions), error
