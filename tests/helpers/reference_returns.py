"""Multi-step targets of one stream as explicit sums in NumPy. Nothing here comes from tdtorch."""

import numpy as np


def create_rollout(seed, shape):
    """Return the arguments of the return functions, with episode ends at random indices."""
    generator = np.random.default_rng(seed)
    value, next_value, reward = generator.normal(size=(3, *shape))
    return {
        "value": value,
        "next_value": next_value,
        "reward": reward,
        "discount": generator.choice([0, 0.5, 0.9, 1], shape, p=[0.15, 0.15, 0.5, 0.2]),
        "rho": generator.uniform(0, 2, shape) * (generator.random(shape) > 0.1),
        "truncated": generator.random(shape) < 0.15,
    }


def get_episode_rows(start, discount, truncated):
    """Return the indices from `start` to the end of its episode or of the rollout."""
    ends = np.flatnonzero((discount[start:] == 0) | truncated[start:])
    return range(start, start + ends[0] + 1 if len(ends) else len(discount))


def sum_errors(value, next_value, reward, discount, truncated, error_weight, trace_weight):
    errors = error_weight * (reward + discount * np.where(discount, next_value, 0) - value)
    return np.array(
        [
            sum(
                np.prod((discount * trace_weight)[t:k]) * errors[k]
                for k in get_episode_rows(t, discount, truncated)
            )
            for t in range(len(value))
        ]
    )


def compute_gae(rho, lam, **rollout):
    return sum_errors(**rollout, error_weight=rho, trace_weight=lam * rho)


def compute_lambda_returns(**rollout):
    return rollout["value"] + compute_gae(**rollout)


def compute_vtrace(rho, lam, max_rho, max_trace_rho, **rollout):
    weights = np.minimum(rho, max_rho), lam * np.minimum(rho, max_trace_rho)
    return rollout["value"] + sum_errors(
        **rollout, error_weight=weights[0], trace_weight=weights[1]
    )


def compute_retrace(rho, lam, **rollout):
    trace_weight = lam * np.minimum(np.append(rho[1:], 0), 1)
    return rollout["value"] + sum_errors(**rollout, error_weight=1, trace_weight=trace_weight)


def compute_n_step_returns(value, next_value, reward, discount, rho, truncated, n):
    results = []
    for t in range(len(value)):
        total, factor = 0, 1
        for k in get_episode_rows(t, discount, truncated)[:n]:
            total += factor * (rho[k] * reward[k] + (1 - rho[k]) * value[k])
            factor *= rho[k] * discount[k]
        results.append(total + (factor * next_value[k] if discount[k] else 0))
    return np.array(results)


def apply_per_stream(function, rollout, **options):
    """Apply one of the functions above to every stream of a [T, ...] rollout."""
    result = np.empty_like(rollout["value"])
    for index in np.ndindex(result.shape[1:]):
        stream = {name: field[:, *index] for name, field in rollout.items()}
        result[:, *index] = function(**stream, **options)
    return result
