"""Learners with eligibility traces, which keep one trace per stream."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tdtorch import rules
from tdtorch._utils import validation
from tdtorch._utils.rows import (
    PerRow,
    apply_weight,
    expand_rows,
    get_compute_dtype,
    mask_terminal_values,
    validate_rows,
)
from tdtorch._utils.scan import scan_forward
from tdtorch.optim import surrogate
from tdtorch.optim.base import Loss, TDOptimizer
from tdtorch.optim.base_optimizers import Base, step_base
from tdtorch.optim.eligibility import AttachGradients, StreamLayout, align_column
from tdtorch.optim.obgd import ObGD
from tdtorch.optim.values import TDRC


class TDLambda(TDOptimizer):
    """Learn by TD(λ). Call `loss` once per time step, in order, and `reset` after a truncation.

        e_t = ρ_t (γ_t λ e_{t−1} + M_t ∇v(S_t)),  with M_t = i_t
        θ += α δ_t e_t

    Row b of successive calls is stream b. γ_t is the discount given to the previous call, so a
    discount of 0 cuts that stream's trace. For a whole rollout, call `sequence_loss`.

    Args:
        lam: the trace decay λ; the class's `default_lam` by default.

    The other arguments are those of `TDOptimizer`.

    >>> w = torch.zeros(2, requires_grad=True)
    >>> optimizer = TDLambda([w], lr=1.0, lam=0.5)
    >>> for state, reward in enumerate([0.0, 1.0]):
    ...     optimizer.zero_grad()
    ...     optimizer.loss(w[state], 0.0, reward, discount=1.0).backward()
    ...     optimizer.step()
    >>> w.tolist()
    [0.5, 1.0]
    """

    default_lam: ClassVar[float] = 0.9
    emphatic: ClassVar[bool] = False
    has_traces = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        lam: float | None = None,
        *,
        weight_decay: float | None = None,
        base: Base = torch.optim.SGD,
        population: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, base=base, population=population)
        self._initialize_traces(lam)

    def _initialize_traces(self, lam: float | None) -> None:
        lam = self.default_lam if lam is None else lam
        lams = {
            validation.validate_float("lam", group.get("lam", lam), maximum=1)
            for group in self.param_groups
        }
        if len(lams) > 1:
            raise ValueError(f"all param groups share one lam, got {sorted(lams)}")
        self.defaults["lam"] = lams.pop()
        for group in self.param_groups:
            group["lam"] = self.defaults["lam"]
        # Not in `state`, whose keys must all be parameters for torch.distributed.checkpoint, and
        # where an entry for a parameter would prevent Adam's lazy initialization.
        self.param_groups[0]["traces"] = {}

    @property
    def traces(self) -> dict[str, Any]:
        """The streams' state from one call of `loss` to the next."""
        return self.param_groups[0]["traces"]

    def loss(
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        *,
        rho: PerRow = 1.0,
        interest: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute the loss of one time step as `TD.loss` does, and advance the traces.

        The traces do not advance while gradients are off.

        Args:
            interest: i_t.
            weight: a factor on M_t.

        Raises:
            ValueError: if `value` has several axes of streams, as a [T, N] rollout has, or another
                shape than in the previous call.
        """
        value, next_value, reward, discount, rho, interest, weight = validate_rows(
            value=value,
            next_value=next_value,
            reward=reward,
            discount=discount,
            rho=rho,
            interest=interest,
            weight=weight,
        )
        with torch.no_grad():
            next_value = mask_terminal_values(next_value, discount)
            error = rules.compute_td_error(value, next_value, reward, discount)
        loss = self._apply_error(value, error, discount, rho, interest, weight, huber_delta)
        return (loss, error) if return_td_error else loss

    @torch.no_grad()
    def apply_td_error(
        self, output: Tensor, td_error: PerRow, discount: PerRow, *, rho: PerRow = 1.0
    ) -> None:
        """Advance the traces by ∇`output`, and update the weights by a given TD error.

        This is a streaming actor's whole update. It needs no loss and no second backward pass, so
        it also bypasses `.grad` accumulation, step hooks, DDP and `GradScaler`.

        Args:
            output: one number per stream, such as log π(A_t|S_t), in the role of v(S_t).
            td_error: δ_t.

        Raises:
            TypeError: if the optimizer has a secondary estimate, which needs `loss`.
        """
        if self._secondary_params:
            raise TypeError(f"{type(self).__name__} has a secondary estimate, so call its loss")
        output, td_error, discount, rho = validate_rows(
            output=output, td_error=td_error, discount=discount, rho=rho
        )
        error = td_error if isinstance(td_error, Tensor) else torch.full_like(output, td_error)
        decay, gain = self._advance_scalars(output, discount, rho, 1.0, 1.0)
        params, gradients, _ = self._advance_eligibility(
            False,
            StreamLayout(output, self.population),
            output,
            error.expand_as(output),
            decay,
            gain,
        )
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient if gradient.dtype == param.dtype else gradient.to(param.dtype)
        step_base(self.base)
        self._opt_called = True  # or a scheduler would warn that `step` was skipped

    def sequence_loss(
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        lam: PerRow | None = None,
        truncated: Tensor | bool = False,
        *,
        rho: PerRow = 1.0,
        interest: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute the forward view on a rollout, as `TD.sequence_loss` does, with M_t as a factor.

        `lam` is the optimizer's by default. No eligibility trace is used or kept. `ETD` continues
        its follow-on trace from call to call, so pass it each rollout once, in order.
        """
        self._check_base_for_sequences()
        lam = self.param_groups[0]["lam"] if lam is None else lam
        arguments = {"value": value, "next_value": next_value, "reward": reward}
        arguments |= {"discount": discount, "rho": rho, "weight": weight}
        value, _, _, discount, rho, _, emphasis, lam = validate_rows(
            **arguments, interest=interest, lam=lam
        )
        if self.emphatic and torch.is_grad_enabled() and value.requires_grad:
            with torch.no_grad():
                follow_on = self._advance_follow_on(value, discount, rho, emphasis, truncated)
                emphasis = rules.compute_trace_emphasis(follow_on, emphasis, lam)
        return self._compute_loss(
            arguments, huber_delta, return_td_error, (lam, truncated), emphasis
        )

    def reset(self, mask: Tensor | Sequence[bool] | None = None) -> None:
        """Cut the traces of the streams where `mask` is true, or of all. Weights are untouched.

        After cutting all, the number of streams may change.
        """
        traces = self.traces
        if mask is None or not traces:
            traces.clear()
            return
        param = self.param_groups[0]["params"][0]
        mask = torch.as_tensor(mask, device=param.device)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be boolean, one entry per stream, got {mask.dtype}")
        if mask.ndim and list(mask.shape) != (shape := traces.get("shape", [1])):
            raise ValueError(f"mask has shape {list(mask.shape)}, but the streams have {shape}")
        discount = torch.as_tensor(
            traces["discount"], dtype=get_compute_dtype(param), device=param.device
        )
        traces["discount"] = discount.masked_fill(mask, 0.0)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with the traces as one entry of the first param group."""
        state_dict = super().state_dict()
        # torch.distributed.checkpoint loads only the dictionary keys that a new optimizer has too,
        # but it loads a tuple whole.
        state_dict["param_groups"][0]["traces"] = tuple(self.traces.items())
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of `state_dict`, with the traces on the parameters' device."""
        super().load_state_dict(state_dict)
        group = self.param_groups[0]
        # Format 1 has the traces under a key of `state`.
        saved = self.state.pop("traces", None) or group.get("traces", ())  # type: ignore[call-overload]
        group["traces"] = torch.utils._pytree.tree_map_only(
            Tensor, lambda trace: trace.to(group["params"][0].device), dict(saved)
        )

    def _check_base_for_sequences(self) -> None:
        if isinstance(self.base, ObGD):
            raise ValueError("base=ObGD bounds trace updates, and sequence_loss keeps no traces")

    def _check_stream_shape(self, shape: list[int]) -> None:
        if self.traces.setdefault("shape", shape) != shape:
            raise ValueError(
                f"the predictions have stream shape {shape}, but the traces follow streams of "
                f"shape {self.traces['shape']}; call reset() to start other streams"
            )

    def _apply_error(
        self,
        value: Tensor,
        error: Tensor,
        discount: PerRow,
        rho: PerRow,
        interest: PerRow,
        weight: PerRow,
        huber_delta: float | None,
    ) -> Tensor:
        """Advance the traces, and return the loss whose gradient is minus the mean of δ e."""
        layout = StreamLayout(value, self.population)
        is_learning = torch.is_grad_enabled() and value.requires_grad
        needs_traces = self.param_groups[0]["lam"] > 0 or isinstance(self.base, ObGD)
        with torch.no_grad():
            clipped = surrogate.clip_td_error(error, huber_delta)
            loss = surrogate.compute_reported_loss(error, clipped, weight, layout.stream_count)
            if not is_learning:
                return loss
            decay, gain = self._advance_scalars(value, discount, rho, interest, weight)
            if needs_traces:
                params, gradients, _ = self._advance_eligibility(
                    False, layout, value, clipped, decay, gain
                )
            else:  # one backward pass serves all streams
                gradients = [clipped * (-1.0 / layout.stream_count) * gain]
        if needs_traces:
            return AttachGradients.apply(loss, gradients, *params)
        return surrogate.attach_surrogate_gradient(loss, gradients, [value])

    def _advance_scalars(
        self, value: Tensor, discount: PerRow, rho: PerRow, interest: PerRow, weight: PerRow
    ) -> tuple[PerRow, PerRow]:
        """Advance each stream's scalars by one step, and return the trace's two factors."""
        traces, lam = self.traces, self.param_groups[0]["lam"]
        if "shape" not in traces and sum(size > 1 for size in value.shape[self.population :]) > 1:
            raise ValueError(
                f"value has shape {list(value.shape)}, but {type(self).__name__}.loss takes one "
                "time step with one axis of streams; call sequence_loss for a [T, N] rollout, or "
                "flatten independent streams"
            )
        self._check_stream_shape(list(value.shape))
        incoming_discount = traces.get("discount", 0.0)
        emphasis = interest
        if self.emphatic:
            traces.update(follow_on=self._compute_next_follow_on(interest), rho=_copy_rows(rho))
            emphasis = rules.compute_trace_emphasis(traces["follow_on"], interest, lam)
        traces["discount"] = _copy_rows(discount)
        emphasis = apply_weight(emphasis, weight)
        return rules.compute_trace_coefficients(emphasis, incoming_discount, rho, lam)

    def _compute_next_follow_on(self, interest: PerRow) -> PerRow:
        previous, discount, rho = (
            self.traces.get(x, 0.0) for x in ("follow_on", "discount", "rho")
        )
        return rules.compute_follow_on(previous, interest, discount, rho)

    def _advance_follow_on(
        self, value: Tensor, discount: PerRow, rho: PerRow, interest: PerRow, truncated: Any
    ) -> Tensor:
        """Compute F_t for every row of a rollout, and keep the last row's state."""
        truncated = self._validate_truncated("value", value, truncated)
        discount, rho, interest = (
            self._to_update_order(expand_rows(x, value)) for x in (discount, rho, interest)
        )
        self._check_stream_shape(list(interest.shape[1:]))
        discount = discount * (~truncated if isinstance(truncated, Tensor) else not truncated)
        offset = torch.cat([self._compute_next_follow_on(interest[0])[None], interest[1:]])  # type: ignore[index]
        follow_on = scan_forward(offset, discount * rho)
        state = {"follow_on": follow_on, "discount": discount, "rho": rho}
        self.traces.update({name: rows[-1].clone() for name, rows in state.items()})
        self.traces.pop("eligibility", None)
        return follow_on.transpose(0, 1) if self.population else follow_on

    def _advance_eligibility(
        self,
        is_secondary: bool,
        layout: StreamLayout,
        output: Tensor,
        error: Tensor,
        decay: PerRow,
        gain: PerRow,
    ) -> tuple[list[Tensor], list[Tensor], PerRow]:
        """Advance the traces of the primary or the secondary weights.

        Returns:
            Those parameters, minus the mean of δ e for each, and ObGD's factor on each stream.
        """
        groups = [g for g in self.param_groups if g.get("secondary", False) == is_secondary]
        members = [(g, p) for g in groups for p in g["params"] if p.requires_grad]
        params = [param for _, param in members]
        key = "secondary_eligibility" if is_secondary else "eligibility"
        traces = layout.advance_traces(self.traces.get(key), output, params, decay, gain)
        self.traces[key] = traces
        column = layout.to_column(error)
        if not isinstance(self.base, ObGD):
            return params, layout.sum_traces(traces, column * (-1.0 / layout.stream_count)), 1.0
        norms = [
            (group, layout.compute_norms(selected))
            for group in groups
            if (selected := [x for x, (g, _) in zip(traces, members, strict=True) if g is group])
        ]
        factor = self.base.compute_step_factor(column, norms)
        gradients = layout.sum_traces(traces, column * factor * (-1.0 / layout.stream_count))
        for gradient, (group, param) in zip(gradients, members, strict=True):
            if group["weight_decay"]:
                mean_factor = align_column(layout.average_streams(factor), param)
                gradient.addcmul_(param, mean_factor, value=group["weight_decay"])
        return params, gradients, (factor.T if factor.ndim == 2 else factor)


class ETD(TDLambda):
    """Learn by emphatic TD(λ) (Sutton, Mahmood and White 2016), used as `TDLambda` is.

        F_t = i_t + γ_t ρ_{t−1} F_{t−1}
        M_t = λ i_t + (1 − λ) F_t

    λ is 0 by default.
    """

    default_lam = 0.0
    emphatic = True

    @property
    def follow_on(self) -> PerRow:
        """F_t of each stream at the latest time step; 0 before the first."""
        return self.traces.get("follow_on", 0.0)


class TDRCLambda(TDLambda, TDRC):
    """Learn by backward-view TDRC(λ) (Elelimy et al. 2025), one time step per call of `loss`.

        θ += α [δ_t e_t + (z_t − ρ_t h_t) ∇v(S_t) − γ_{t+1} z_t ∇v(S_{t+1})]
        u += α₂ [δ_t e^h_t − h_t ∇h(S_t) − β u]

    e, e^h and z are the traces of ∇v, ∇h and h, which all decay as in `TDLambda`. With
    `secondary_decay=0` it is TDC(λ). The arguments are those of `TDRC`, and `lam`, 0.9 by default.

    >>> w, u = torch.zeros(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    >>> optimizer = TDRCLambda([w], [u], lr=0.5, lam=0.8)
    >>> optimizer.loss(w[0], w[1], 1.0, 0.9, secondary=u[0]).backward()
    >>> optimizer.step()
    >>> w.tolist(), u.tolist()
    ([0.5, 0.0], [0.5, 0.0])
    """

    def __init__(
        self,
        params: ParamsT,
        secondary_params: ParamsT,
        lr: float | Tensor | None = None,
        lam: float | None = None,
        **options: Any,
    ) -> None:
        TDRC.__init__(self, params, secondary_params, lr, **options)
        self._initialize_traces(lam)

    def loss(  # type: ignore[override]
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        *,
        secondary: Tensor,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute the loss of one time step as `TDRC.loss` does, and advance the traces."""
        arguments = {"value": value, "next_value": next_value, "reward": reward}
        arguments |= {"discount": discount, "rho": rho, "weight": weight, "secondary": secondary}
        value, next_value, reward, discount, rho, weight, h = rows = validate_rows(**arguments)
        if not (torch.is_grad_enabled() and value.requires_grad):
            return self._compute_loss(arguments, huber_delta, return_td_error)
        next_value = mask_terminal_values(next_value, discount)
        predictions = value, next_value, self._route_secondary(list(arguments), rows)
        layout = StreamLayout(value, self.population)
        with torch.no_grad():
            error = rules.compute_td_error(value, next_value, reward, discount)
            clipped = surrogate.clip_td_error(error, huber_delta)
            loss = surrogate.compute_reported_loss(error, clipped, weight, layout.stream_count)
            decay, gain = self._advance_scalars(value, discount, rho, 1.0, weight)
            past_secondary = decay * self.traces.get("secondary", 0.0)
            self.traces["secondary"] = past_secondary + gain * h
            params, gradients, scales = [], [], []
            for is_secondary, output in ((False, value), (True, h)):
                result = self._advance_eligibility(
                    is_secondary, layout, output, clipped, decay, gain
                )
                params += result[0]
                gradients += result[1]
                factor = result[2].reshape(value.shape) if isinstance(result[2], Tensor) else 1.0
                scales.append(factor / layout.stream_count)
            coefficients = (
                -past_secondary * scales[0],
                discount * self.traces["secondary"] * scales[0],
                weight * h * scales[1],
            )
        loss = surrogate.attach_surrogate_gradient(loss, coefficients, predictions)
        loss = AttachGradients.apply(loss, gradients, *params)
        return (loss, error) if return_td_error else loss

    def sequence_loss(
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        lam: PerRow | None = None,
        truncated: Tensor | bool = False,
        **options: Any,
    ) -> Loss:
        """Compute `TDRC.sequence_loss`, with the optimizer's `lam` by default."""
        self._check_base_for_sequences()
        lam = self.param_groups[0]["lam"] if lam is None else lam
        transition = value, next_value, reward, discount
        return TDRC.sequence_loss(self, *transition, lam, truncated, **options)


def _copy_rows(argument: PerRow) -> PerRow:
    """Copy a tensor, since the caller may refill it before the next step."""
    return argument.clone() if isinstance(argument, Tensor) else argument
