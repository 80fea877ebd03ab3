"""Videos of the policies that a study has learned."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from PIL import Image
from torch import nn

from tdtorch._utils import seeding
from tdtorch._utils.files import atomic_write
from tdtorch.envs.policy_adapters import PolicyAdapter
from tdtorch.nn import load_policy
from tdtorch.studies.experiments import gym_settings, user_code
from tdtorch.studies.storage.run_directory import RunDirectory
from tdtorch.studies.study import Study, list_jobs

_SECONDS, _FRAMES_PER_SECOND, _MAX_SIZE = 6, 20, (320, 320)
_VIDEO_PURPOSE = "video"


def write_videos(study: Study, directory: RunDirectory) -> list[Path]:
    """Write a GIF for each control job: its first seed, under TDERC or else its first method."""
    jobs, paths = {job.key: job for job in list_jobs(study)}, []
    with directory.acquire_report_lock():
        for shard in directory.read_plan(directory.read_study()):
            job, checkpoint = jobs.get(shard.job.key), directory.get_checkpoint_path(shard)
            is_control = job and job.kind in ("control", "online")
            if job and is_control and shard.part == 1 and shard.job.members & job.members:
                networks = gym_settings.import_networks(job.settings, ["encoder", "actor_factory"])
                paths.append(directory.videos_path / f"{checkpoint.stem}.gif")
                _record_video(job.task, load_policy(checkpoint, **networks), paths[-1])
    if not paths:
        raise ValueError("--video shows a learned policy, and this study has no control experiment")
    return paths


def _record_video(task: str, policy: nn.Module, path: Path) -> None:
    """Write a few seconds of `policy` in real time, over as many episodes as that takes."""
    if not all(parameter.isfinite().all() for parameter in policy.parameters()):
        raise ValueError(f"the policy for {task} has diverged, so there is nothing to show")
    try:
        with _make_rendering_env(user_code.import_task(task)) as env:
            rate = env.metadata.get("render_fps", _FRAMES_PER_SECOND)
            stride = max(1, round(rate / _FRAMES_PER_SECOND))
            first, *others = _render_frames(env, policy, int(_SECONDS * rate), stride)
    except Exception as error:  # each renderer raises its own types
        raise OSError(f"cannot render {task}: {error}") from error
    with atomic_write(path) as file:
        first.save(
            file, "gif", save_all=True, append_images=others, duration=1e3 * stride / rate, loop=0
        )


def _make_rendering_env(task: Any) -> gymnasium.Env:
    if callable(task):
        return task(render_mode="rgb_array")
    return gymnasium.make(task, render_mode="rgb_array", disable_env_checker=True)


def _render_frames(
    env: gymnasium.Env, policy: nn.Module, step_count: int, stride: int
) -> Iterator[Image.Image]:
    adapter = PolicyAdapter(policy, env.observation_space, env.action_space)
    generator = seeding.create_generator(0, _VIDEO_PURPOSE)
    space, (obs, _) = env.observation_space, env.reset(seed=0)
    empty_batch: Any = create_empty_array(space)
    for step in range(step_count):
        if step % stride == 0:
            frame = Image.fromarray(np.asarray(env.render()))
            frame.thumbnail(_MAX_SIZE)
            yield frame
        batch = concatenate(space, [obs], empty_batch)
        obs, _, terminated, truncated, _ = env.step(adapter.sample(batch, generator)[0])
        if terminated or truncated:
            obs, _ = env.reset()
