"""Which column names mean which field of a log."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

VECTOR_FIELDS = ("obs", "next_obs", "action")
LABEL_FIELDS = ("env", "episode")
_SPELLINGS = {
    "obs": "obs observation state current_obs current_state obs_before state_before",
    "next_obs": "next_obs next_observation next_state new_obs new_observation new_state obs_next "
    "observation_next state_next obs_prime state_prime obs_after state_after obs_tp1",
    "action": "action act",
    "reward": "reward rew",
    "terminated": "terminated terminal termination is_terminal is_terminated absorbing",
    "truncated": "truncated timeout truncation is_truncated is_timeout timed_out",
    "time_limit_truncated": "time_limit_truncated",
    "done": "done is_done episode_done episode_terminal episode_end end_of_episode dones_float",
    "is_last": "is_last",
    "not_done": "not_done nonterminal not_terminal mask",
    "discount": "discount",
    "valid": "valid is_valid",
    "episode_start": "episode_start is_first is_init is_start new_episode",
    "log_prob": "log_prob logp log_probability action_log_prob action_logp act_log_prob "
    "sample_log_prob behaviour_log_prob behavior_log_prob behaviour_logp behavior_logp",
    "prob": "prob probability action_prob action_probability behaviour_prob behavior_prob "
    "behaviour_probability behavior_probability propensity propensity_score pscore "
    "action_propensity",
    "rho": "rho ratio importance_ratio importance_sampling_ratio importance_weight is_ratio",
    "env": "env env_id env_index env_idx agent_id agent_index worker_id worker_index",
    "episode": "episode ep episode_id episode_index episode_idx episode_number episode_num eps_id "
    "ep_id trajectory traj trajectory_id traj_id trajectory_index traj_index",
    "step": "step",
    "counter": "t timestep step_count step_index step_idx step_id step_number frame_index",
}
_FIELDS = {
    word.replace("_", "") + plural: field
    for field, words in _SPELLINGS.items()
    for word in words.split()
    for plural in (("", "s") if len(word) > 2 else ("",))
}
_STEMS = sorted(
    (word for field in VECTOR_FIELDS for word in _SPELLINGS[field].split()), key=len, reverse=True
)
_COMPONENT = re.compile(rf"({'|'.join(_STEMS)})s?(?:_?(\d+)|_(.+?))(_next|_prime)?")
# Names with a vector's prefix that are not components of it, and names that may not be.
_NOT_COMPONENT = re.compile(
    r"observation_space|action_(.*_)?(mask|logit|dist|entropy|(neg_?)?log_?p|(log)?prob|probability"
    r"|space|next|prev|previous)s?(_.*)?"
)
_AMBIGUOUS_COMPONENT = re.compile(
    r"((next_)?state_(value|action)|action_(value|q|advantage|mean|mu|std|sigma|log_?std|noise|name"
    r"|label|ratio|score|cost|reward))s?(_.*)?"
)
# An environment's own info keys, such as FrozenLake's `prob`, say nothing about the behaviour.
_INFO_FIELDS = ("log_prob", "prob", "rho", "time_limit_truncated", "env")
_ENVIRONMENT_INFO_KEYS = ("prob", "probs", "probability", "ratio", "ratios")
# An unknown name that matches is an error if the log has none of the fields.
_SUSPICIOUS_NAMES = {
    "terminated done": r"(^|_)(termin(?!.*obs)|absorb|(done|game_?over|dead|died|finished|ended)s?"
    r"(_|$)|end$)",
    "truncated time_limit_truncated": r"trunc|timed?_?out|time_?limit",
    "next_obs": r"^(prev|previous|last|old)_(obs|state)|^(obs|state)s?_?2$|^step_type$",
}
_SPELL_CHECKED_FIELDS = {*VECTOR_FIELDS, "reward", "terminated", "truncated", "log_prob", "rho"}


class ParsedName(NamedTuple):
    """The field that a name spells, and for a vector's component its prefix and index or name."""

    field: str | None = None
    stem: str = ""
    component: int | str | None = None


@lru_cache(4_096)
def normalize_name(name: str) -> str:
    """Return `name` in snake case, without the prefix of a library's container."""
    name = re.sub(r"^(steps|collector|policy)[./]", "", name[:200])
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()))


@lru_cache(4_096)
def parse_name(name: str) -> ParsedName:
    """Return what `name` spells, in any letter case and punctuation."""
    normalized = normalize_name(name)
    prefix, _, rest = normalized.partition("_")
    if field := _FIELDS.get(normalized.replace("_", "")):
        return ParsedName(field)
    field = _FIELDS.get(rest.replace("_", ""))
    if prefix in ("info", "infos") and field in _INFO_FIELDS and rest not in _ENVIRONMENT_INFO_KEYS:
        return ParsedName(field)
    if prefix == "next" and field in ("reward", "terminated", "truncated", "done"):
        return ParsedName(field, "next")
    if (match := _COMPONENT.fullmatch(normalized)) and not _NOT_COMPONENT.fullmatch(normalized):
        stem, index, component, successor = match.groups()
        field = "next_obs" if successor else _FIELDS[stem.replace("_", "")]
        return ParsedName(field, stem, int(index) if index else component)
    return ParsedName()


def assign_columns(
    names: Iterable[str], log_prob: str | None = None, *, is_table: bool = False
) -> dict[str, list[str]]:
    """Return the names of each field: a vector's components in order, or a scalar's duplicates.

    Args:
        log_prob: the name that holds the behaviour's log-probabilities, if it is not a usual one.
        is_table: whether the names are columns. Beside an array `obs`, `obs_mean` is metadata,
            but beside a column `obs` it may be a component.
    """
    names = list(names)
    parsed: dict[str, list[tuple[str, ParsedName]]] = defaultdict(list)
    for name in names:
        meaning = parse_name(name)
        if log_prob is not None:
            if log_prob.lower() in (name.lower(), re.sub(r"^infos?[./]", "", name.lower())):
                is_prob = parse_name(re.sub(r"^infos?[./]", "", name)).field == "prob"
                meaning = ParsedName("prob" if is_prob else "log_prob")
            elif meaning.field in ("log_prob", "prob"):
                continue
        if meaning.field:
            parsed[meaning.field].append((name, meaning))
    if log_prob is not None and not parsed.keys() & {"log_prob", "prob"}:
        raise ValueError(f"there is no {log_prob!r} among {_format_names(names)}")
    # TorchRL stores a step's outcome under `next`, and the previous step's at the root.
    is_torchrl = any(re.match(r"next[./](reward|done)", name) for name in names) or all(
        meaning.stem for _, meaning in parsed.get("reward", ())
    )
    columns, components = {}, {}
    for field, entries in parsed.items():
        if field in VECTOR_FIELDS:
            components[field] = _select_components(field, entries, is_table)
            columns[field] = list(components[field].values())
        else:
            preferred = [name for name, meaning in entries if bool(meaning.stem) == is_torchrl]
            columns[field] = preferred or [name for name, _ in entries]
    used = {name for group in columns.values() for name in group}
    _check_unknown_names([name for name in names if name not in used], set(columns))
    if missing := [field for field in ("obs", "reward") if field not in columns]:
        raise ValueError(f"there is no {' and no '.join(missing)} among {_format_names(names)}")
    if "next_obs" in columns and None not in components["obs"] | components["next_obs"]:
        if unpaired := components["obs"].keys() ^ components["next_obs"].keys():
            name = (components["obs"] | components["next_obs"])[min(unpaired, key=str)]
            raise ValueError(f"obs and next_obs have different components: {name!r} is unpaired")
        columns["next_obs"] = [components["next_obs"][key] for key in components["obs"]]
    return columns


def _select_components(
    field: str, entries: list[tuple[str, ParsedName]], is_table: bool
) -> dict[int | str | None, str]:
    """Return a vector's names by component, in order."""
    if not is_table and any(meaning.component is None for _, meaning in entries):
        entries = [entry for entry in entries if entry[1].component is None]
    ambiguous = [
        entry for entry in entries if _AMBIGUOUS_COMPONENT.fullmatch(normalize_name(entry[0]))
    ]
    entries = [entry for entry in entries if entry not in ambiguous] or entries
    first_name, first = entries[0]
    for name, meaning in ambiguous:
        if (
            (name, meaning) not in entries
            and meaning.stem == first.stem
            and isinstance(first.component, str)
        ):
            raise ValueError(
                f"{name!r} may or may not be a component of {field}; remove it, or number the "
                f"components as {field}_0, {field}_1, ..."
            )
    components: dict[int | str | None, str] = {}
    for name, meaning in entries:
        if meaning.component in components:
            raise ValueError(
                f"{components[meaning.component]!r} and {name!r} mean the same; remove one"
            )
        if meaning.stem != first.stem or type(meaning.component) is not type(first.component):
            raise ValueError(
                f"{first_name!r} and {name!r} are both read as {field}, whose columns must share "
                "one prefix and be all numbered or all named; rename or remove one"
            )
        components[meaning.component] = name
    indices = sorted(key for key in components if isinstance(key, int))
    if gaps := [a + 1 for a, b in zip([0, *indices], indices, strict=False) if b > a + 1]:
        raise ValueError(f"column {gaps[0]} of {field} is missing")
    return {index: components[index] for index in indices} if indices else components


def _check_unknown_names(names: list[str], fields: set[str]) -> None:
    """Reject a name that may mean an absent field, since ignoring it would change the result."""
    candidates = {
        word: field
        for field in sorted(_SPELL_CHECKED_FIELDS - fields)
        for word in _SPELLINGS[field].split()
        if len(word) > 4
    }
    stems = {normalize_name(name).rstrip("_0123456789"): name for name in names}
    for stem, name in stems.items():
        if parse_name(name).field is None and (
            nearest := difflib.get_close_matches(stem, candidates, 1, 0.85)
        ):
            raise ValueError(f"unknown name {name!r}; the nearest is {nearest[0]!r}")
    for key, pattern in _SUSPICIOUS_NAMES.items():
        alternatives = key.split()
        for name in names if fields.isdisjoint(alternatives) else ():
            if re.search(pattern, normalize_name(name)):
                raise ValueError(
                    f"the meaning of {name!r} is ambiguous, since there is no {alternatives[0]}; "
                    f"add {alternatives[0]}, or rename or remove {name!r}"
                )


def _format_names(names: list[str]) -> str:
    listed = [repr(name[:40]) for name in names[:20]]
    return ", ".join(listed + ["..."] * (len(names) > 20)) or "its contents"
