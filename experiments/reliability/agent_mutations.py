"""Inject one fault at a time into a copy of the agents, and print the first test that fails."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = [
    "algorithms/test_gradients",
    "algorithms/test_normalized_gradients",
    "training/test_sources",
]
CONTROL, SOFT = "algorithms/emphatic_actor_critic", "algorithms/soft_actor_critic"
NORMALIZED, EMPHASIS = "algorithms/normalized_actor_critic", "algorithms/emphasis"
FAULTS = {  # the file, a text in it, and its replacement
    "no emphasis in the actor": (CONTROL, "weights.flatten(0, 1) * objective", "objective"),
    "no bootstrap": (CONTROL, "next_value = self.actor", "next_value = 0 * self.actor"),
    "maximum of the twins": (SOFT, "both.amin(0)", "both.amax(0)"),
    "no emphasis in evaluation": ("algorithms/policy_evaluation", 'options["weight"] =', "_ ="),
    "entropy coefficient moves away": (SOFT, "value=_ENTROPY", "value=-_ENTROPY"),
    "no ratio in evaluation": ("algorithms/policy_evaluation", 'options["rho"] =', "_ ="),
    "actor's ratio is not clipped": (CONTROL, "rho.clamp(max=_MAX_ACTOR_RATIO)", "rho"),
    "next action from the wrong state": (CONTROL, "self.actor(next_obs)", "self.actor(obs)"),
    "actor's gradient reaches the critic": (CONTROL, "inputs=self._actor_params", ""),
    "target network is frozen": (
        "algorithms/critic_learner",
        "pairs, self._target_rate",
        "pairs, 0",
    ),
    "emphasis crosses episode ends": (EMPHASIS, "2 * batch.not_done", "2 + 0 * batch.not_done"),
    "control variate has the wrong sign": (EMPHASIS, "1 - rho", "rho - 1"),
    "no entropy in the target": (NORMALIZED, "self.entropy_coefficient * bonus", "0 * bonus"),
    "weights are not projected": (NORMALIZED, "project_weights(self.critic.network)", "pass"),
    "truncation ends the return": (
        "training/replay_source",
        "(~terminated).to",
        '(~terminated & ~rows["truncated"]).to',
    ),
    "n-step target crosses a truncation": (
        "training/online_source",
        'rows["not_done"] == 0',
        'rows["discount"] == 0',
    ),
}


def find_failing_test(directory):
    paths = [f"tests/{name}.py" for name in TESTS]
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *paths]
    environment = os.environ | {"PYTHONPATH": str(directory)}
    output = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    failure = re.search(r"^FAILED \S+::(\w+)", output.stdout, re.MULTILINE)
    assert failure or output.returncode == 0, output.stdout
    return failure[1] if failure else "none"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for name in ("tdtorch", "tests"):
            shutil.copytree(ROOT / name, Path(directory, name))
        shutil.copy(ROOT / "pyproject.toml", directory)
        print(f"fault,first_failing_test\nno fault,{find_failing_test(directory)}", flush=True)
        for name, (module, text, replacement) in FAULTS.items():
            path = Path(directory, "tdtorch", f"{module}.py")
            source = path.read_text()
            assert text in source, name
            path.write_text(source.replace(text, replacement))
            print(f"{name},{find_failing_test(directory)}", flush=True)
            path.write_text(source)
