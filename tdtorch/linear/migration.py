"""Migration of the state dicts of `Sweep` and `FollowOn` to the current format."""

from typing import Any

from tdtorch._utils.serialization import FORMAT_VERSION, check_format_version

_FORMAT_1_KEYS = {"memory": "auxiliary_weights", "carried": "trace_state"}


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` in the current format. Format 1 stored no version."""
    if check_format_version(state.get("format_version", 1), "the state dict") > 1:
        return state
    migrated = {_FORMAT_1_KEYS.get(key, key): value for key, value in state.items()}
    migrated["trace_state"] = migrated["trace_state"].T  # it was [seeds, 3]
    return migrated | {"format_version": FORMAT_VERSION}
