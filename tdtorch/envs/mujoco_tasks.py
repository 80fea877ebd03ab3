"""Observations, rewards and resets of Gymnasium's eleven v5 MuJoCo tasks, over a batch.

Operations keep Gymnasium's order and precision, so that the results agree to the last bit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tdtorch.envs.vector_simulator import Array

Fields = Any  # has the fields of MjData as attributes [copies, ...], and the MjModel as `model`


class MujocoTask(NamedTuple):
    """What distinguishes one task from the others.

    Attributes:
        step_microseconds: the approximate cost of one copy's step, which limits the thread count.
        sample_start: maps a generator and the model to the initial `qpos` and `qvel`.
        observe: returns the parts of the observations, each as [copies, n].
        evaluate: maps the fields, the float32 sum of squared actions and the forward velocity to
            the rewards and the termination flags.
        get_position: returns the coordinate whose rate of change is the forward velocity.
        derived_fields: those that it reads, besides `qpos`, `qvel` and `ctrl`.
    """

    step_microseconds: int
    sample_start: Callable[[np.random.Generator, Any], tuple[Array, Array]]
    observe: Callable[[Fields], list[Array]]
    evaluate: Callable[[Fields, Array, Array], tuple[Array, Any]]
    get_position: Callable[[Fields], Array] = lambda data: data.qpos[:, 0]
    derived_fields: tuple[str, ...] = ()


def _clip(values: Array, bound: float) -> Array:
    return np.minimum(np.maximum(values, -bound), bound)  # `np.clip` has twice the overhead


def _flatten(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _sum_squares(values: Array) -> Array:
    return np.square(_flatten(values)).sum(1)


def _compute_distance(first: Array, second: Array) -> Array:
    difference = first - second
    return np.sqrt(np.vecdot(difference, difference))


def _create_start_sampler(scale: float, *, normal_velocity: bool = False) -> Any:
    def sample_start(generator: np.random.Generator, model: Any) -> tuple[Array, Array]:
        qpos = model.qpos0 + generator.uniform(-scale, scale, model.nq)
        if normal_velocity:
            return qpos, scale * generator.standard_normal(model.nv)
        return qpos, generator.uniform(-scale, scale, model.nv)

    return sample_start


def _observe_walker(data: Fields) -> list[Array]:
    return [data.qpos[:, 1:], _clip(data.qvel, 10.0)]


def _evaluate_hopper(data: Fields, effort: Array, velocity: Array) -> tuple[Array, Array]:
    is_bounded = (np.abs(np.concatenate([data.qpos[:, 2:], data.qvel], 1)) < 100.0).all(1)
    healthy = is_bounded & (data.qpos[:, 1] > 0.7) & (np.abs(data.qpos[:, 2]) < 0.2)
    return velocity + healthy - 1e-3 * effort, ~healthy


def _evaluate_walker(data: Fields, effort: Array, velocity: Array) -> tuple[Array, Array]:
    height = data.qpos[:, 1]
    healthy = (height > 0.8) & (height < 2.0) & (np.abs(data.qpos[:, 2]) < 1.0)
    return velocity + healthy - 1e-3 * effort, ~healthy


def _evaluate_ant(data: Fields, effort: Array, velocity: Array) -> tuple[Array, Array]:
    healthy = (data.qpos[:, 2] >= 0.2) & (data.qpos[:, 2] <= 1.0)
    cost = 0.5 * effort + 5e-4 * _sum_squares(_clip(data.cfrc_ext, 1.0))
    return velocity + healthy - cost, ~healthy


def _observe_humanoid(data: Fields) -> list[Array]:
    inertia, velocity, force = (_flatten(x[:, 1:]) for x in (data.cinert, data.cvel, data.cfrc_ext))
    return [data.qpos[:, 2:], data.qvel, inertia, velocity, data.qfrc_actuator[:, 6:], force]


def _compute_humanoid_costs(data: Fields) -> tuple[Array, Array]:
    return 0.1 * _sum_squares(data.ctrl), np.minimum(5e-7 * _sum_squares(data.cfrc_ext), 10.0)


def _compute_mass_center(data: Fields) -> Array:
    mass = data.model.body_mass
    return np.einsum("b,nbj->nj", mass, data.xipos)[:, 0] / mass.sum()


def _evaluate_humanoid(data: Fields, effort: Array, velocity: Array) -> tuple[Array, Array]:
    healthy = (data.qpos[:, 2] > 1.0) & (data.qpos[:, 2] < 2.0)
    control_cost, contact_cost = _compute_humanoid_costs(data)
    return 1.25 * velocity + 5.0 * healthy - (control_cost + contact_cost), ~healthy


def _evaluate_standup(data: Fields, effort: Array, velocity: Array) -> tuple[Array, bool]:
    control_cost, contact_cost = _compute_humanoid_costs(data)
    return data.qpos[:, 2] / data.model.opt.timestep - control_cost - contact_cost + 1, False


def _evaluate_pendulum(data: Fields, effort: Array, velocity: Array) -> tuple[Array, Array]:
    terminated = np.abs(data.qpos[:, 1]) > 0.2
    return 1.0 - terminated, terminated


def _observe_double_pendulum(data: Fields) -> list[Array]:
    cart, angles = data.qpos[:, :1], data.qpos[:, 1:]
    force = _clip(data.qfrc_constraint[:, :1], 10.0)
    return [cart, np.sin(angles), np.cos(angles), _clip(data.qvel, 10.0), force]


def _evaluate_double_pendulum(data: Fields, effort: Array, velocity: Array) -> tuple[Array, Array]:
    tip_x, _, tip_height = data.site_xpos[:, 0].T
    # `float_power` rounds as a scalar's `**` does, and `square` sometimes does not.
    terms = np.float_power([tip_x, tip_height - 2, data.qvel[:, 1], data.qvel[:, 2]], 2)
    distance_cost, speed_cost = 0.01 * terms[0] + terms[1], 1e-3 * terms[2] + 5e-3 * terms[3]
    return 10.0 * (tip_height > 1) - distance_cost - speed_cost, tip_height <= 1


def _sample_reacher_start(generator: np.random.Generator, model: Any) -> tuple[Array, Array]:
    qpos = model.qpos0 + generator.uniform(-0.1, 0.1, model.nq)
    while np.linalg.norm(target := generator.uniform(-0.2, 0.2, 2)) >= 0.2:
        pass
    qvel = generator.uniform(-0.005, 0.005, model.nv)
    qpos[-2:], qvel[-2:] = target, 0
    return qpos, qvel


def _observe_reacher(data: Fields) -> list[Array]:
    angles, offset = data.qpos[:, :2], data.xpos[:, -2, :2] - data.xpos[:, -1, :2]
    return [np.cos(angles), np.sin(angles), data.qpos[:, 2:], data.qvel[:, :2], offset]


def _evaluate_reacher(data: Fields, effort: Array, velocity: Array) -> tuple[Array, bool]:
    fingertip, target = data.xpos[:, -2], data.xpos[:, -1]
    return -_compute_distance(fingertip, target) - effort, False


def _sample_pusher_start(generator: np.random.Generator, model: Any) -> tuple[Array, Array]:
    cylinder = 0.0, 0.0
    while np.linalg.norm(cylinder) <= 0.17:
        cylinder = generator.uniform(-0.3, 0), generator.uniform(-0.2, 0.2)
    qpos, qvel = model.qpos0.copy(), generator.uniform(-0.005, 0.005, model.nv)
    qpos[-4:], qvel[-4:] = (*cylinder, 0, 0), 0
    return qpos, qvel


def _evaluate_pusher(data: Fields, effort: Array, velocity: Array) -> tuple[Array, bool]:
    fingertips, cylinder, goal = data.xpos[:, -3], data.xpos[:, -2], data.xpos[:, -1]
    reward = -_compute_distance(cylinder, goal) - 0.1 * effort
    return reward - 0.5 * _compute_distance(cylinder, fingertips), False


_HUMANOID_FIELDS = ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")

MUJOCO_TASKS = {
    "Ant-v5": MujocoTask(
        160,
        _create_start_sampler(0.1, normal_velocity=True),
        lambda data: [data.qpos[:, 2:], data.qvel, _flatten(_clip(data.cfrc_ext[:, 1:], 1.0))],
        _evaluate_ant,
        lambda data: data.xpos[:, 1, 0],
        ("xpos", "cfrc_ext"),
    ),
    "HalfCheetah-v5": MujocoTask(
        30,
        _create_start_sampler(0.1, normal_velocity=True),
        lambda data: [data.qpos[:, 1:], data.qvel],
        lambda data, effort, velocity: (velocity - 0.1 * effort, False),
    ),
    "Hopper-v5": MujocoTask(70, _create_start_sampler(5e-3), _observe_walker, _evaluate_hopper),
    "Humanoid-v5": MujocoTask(
        200,
        _create_start_sampler(0.01),
        _observe_humanoid,
        _evaluate_humanoid,
        _compute_mass_center,
        ("xipos", *_HUMANOID_FIELDS),
    ),
    "HumanoidStandup-v5": MujocoTask(
        400,
        _create_start_sampler(0.01),
        _observe_humanoid,
        _evaluate_standup,
        derived_fields=_HUMANOID_FIELDS,
    ),
    "InvertedDoublePendulum-v5": MujocoTask(
        40,
        _create_start_sampler(0.1, normal_velocity=True),
        _observe_double_pendulum,
        _evaluate_double_pendulum,
        derived_fields=("site_xpos", "qfrc_constraint"),
    ),
    "InvertedPendulum-v5": MujocoTask(
        20, _create_start_sampler(0.01), lambda data: [data.qpos, data.qvel], _evaluate_pendulum
    ),
    "Pusher-v5": MujocoTask(
        40,
        _sample_pusher_start,
        lambda data: [data.qpos[:, :7], data.qvel[:, :7], _flatten(data.xpos[:, -3:])],
        _evaluate_pusher,
        derived_fields=("xpos",),
    ),
    "Reacher-v5": MujocoTask(
        20, _sample_reacher_start, _observe_reacher, _evaluate_reacher, derived_fields=("xpos",)
    ),
    "Swimmer-v5": MujocoTask(
        40,
        _create_start_sampler(0.1),
        lambda data: [data.qpos[:, 2:], data.qvel],
        lambda data, effort, velocity: (velocity - 1e-4 * effort, False),
    ),
    "Walker2d-v5": MujocoTask(90, _create_start_sampler(5e-3), _observe_walker, _evaluate_walker),
}
