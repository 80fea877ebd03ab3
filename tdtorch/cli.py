"""The `tdtorch` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import atexit
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from tdtorch._utils import imports

_INTERRUPTED_STATUS = 130
_FIGURE_FORMATS = ("png", "pdf", "svg")
_POLICY_HELP = "a checkpoint, a .pt2 file, module:name or file.py:name"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tdtorch: error: {message} (see {self.prog} --help)\n")


def number(text: str) -> float:
    """Parse 100000, 1e5 or 100_000. argparse shows this function's name in its errors."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tdtorch", description="Run studies, and evaluate policies from logs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="show the presets").set_defaults(command=_list_studies)

    run = commands.add_parser("run", help="run a study, or finish one that was stopped")
    run.add_argument("study", metavar="PRESET_OR_YAML", help="a preset's name, or a YAML file")
    run.add_argument(
        "--out", type=Path, metavar="DIR", help="the run directory (default: runs/NAME)"
    )
    run.add_argument("--tasks", nargs="+", metavar="TASK", help="Gymnasium ids or finite problems")
    run.add_argument("--methods", nargs="+", metavar="METHOD", help="such as off-pac or tderc")
    run.add_argument("--seeds", type=number, metavar="N", help="run seeds 0 to N - 1")
    run.add_argument("--steps", type=number, metavar="N", help="transitions per seed")
    run.add_argument(
        "--set",
        dest="overrides",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting, as in gamma=0.9 or control.hidden=[32,32]",
    )
    run.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    run.add_argument("--workers", type=number, metavar="N", help="shards at once (default: fit)")
    run.add_argument("--launcher", type=str.lower, choices=["local", "slurm"], default="local")
    run.add_argument("--slurm", nargs="+", metavar="NAME=VALUE", help="options of sbatch")
    run.add_argument("--logger", metavar="NAME", help="tensorboard, csv or module:Class")
    run.add_argument("--save-every", type=float, default=30, metavar="SECONDS", help="default: 30")
    run.add_argument("--video", action="store_true", help="save a GIF of each learned policy")
    run.add_argument("--save-logs", action="store_true", help="save each seed's transitions")
    run.set_defaults(command=_run_study)

    plot = commands.add_parser("plot", help="redraw a run directory's figures, and print its table")
    plot.add_argument("directory", type=Path, metavar="DIR")
    plot.set_defaults(
        command=lambda arguments: _print_report(arguments.directory, arguments.format)
    )
    for command in (run, plot):
        command.add_argument("--format", type=str.lower, choices=_FIGURE_FORMATS, default="png")

    export = commands.add_parser("export", help="write a policy as a torch.export program")
    export.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="of ActorCritic")
    export.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .pt2 file")
    export.add_argument("--policy-method", metavar="METHOD", help="default: tderc, or the first")
    export.add_argument("--policy-seed", type=number, metavar="N", help="default: the first")
    for flag in ("--encoder", "--actor-factory"):
        export.add_argument(flag, metavar="MODULE:NAME", help="if the policy was trained with one")
    export.set_defaults(command=_export_policy)

    evaluate = commands.add_parser("evaluate", help="estimate a policy's value from logs")
    evaluate.add_argument("--policy", required=True, metavar="FILE", help=_POLICY_HELP)
    evaluate.set_defaults(command=_evaluate_policy)
    rank = commands.add_parser("rank", help="compare policies by their values from logs")
    rank.add_argument("--policies", required=True, nargs="+", metavar="FILE", help=_POLICY_HELP)
    rank.set_defaults(command=_rank_policies)
    for command in (evaluate, rank):
        _add_log_arguments(command.add_argument)
    return parser


def _add_log_arguments(add: Any) -> None:
    add("logs", metavar="LOGS", help=".npz, HDF5, CSV or Parquet, or a Minari directory or id")
    add("--gamma", type=float, default=0.99, help="the discount (default: 0.99)")
    add("--horizon", type=number, metavar="N", help="steps in the return; allows --gamma 1")
    add("--method", default="auto", help="auto (default), model, lstd, td, dr, pdis, tderc, ...")
    add("--seed", type=number, default=0, metavar="N")
    add("--steps", type=number, metavar="N", help="updates per fit (default: by the logs' size)")
    add("--encoder", metavar="MODULE:NAME", help="builds a network for images")
    add("--device", default="cpu", metavar="D", help="cpu (default), cuda, cuda:N or auto")
    add("--time-limit", type=number, metavar="N", help="for logs that do not mark truncations")
    add("--log-prob", metavar="NAME", help="the column of the behaviour's log-probabilities")
    add("--policy-method", metavar="METHOD", help="which of a checkpoint's (default: tderc)")
    add("--policy-seed", type=number, metavar="N", help="which of its seeds (default: the first)")
    add("--json", type=Path, metavar="FILE", help="save the result")
    add("--figure", type=Path, metavar="FILE", help="draw it, as .png, .pdf or .svg")


def _list_studies(_: argparse.Namespace) -> None:
    from tdtorch.studies import presets, yaml_loader

    files = presets.list_presets() | presets.list_checkout_studies()
    width = max(map(len, files))
    for name, path in files.items():
        print(f"{name:{width}}  {yaml_loader.read_document(path).get('description', '')}")


def _run_study(arguments: argparse.Namespace) -> None:
    from tdtorch.studies import presets, process

    path, slurm = presets.find_study_file(arguments.study), _parse_slurm_options(arguments)
    process.configure(arguments.video)
    from tdtorch.studies import config
    from tdtorch.studies.storage.run_directory import RunDirectory

    directory = RunDirectory(arguments.out or Path("runs", path.stem))
    flags = _get_flags(arguments, "tasks", "methods", "seeds", "steps", "overrides")
    study = config.load_study(path, **flags, stored=config.load_stored_study(directory.config_path))

    from tdtorch.studies import runner
    from tdtorch.studies.execution.options import Options

    flags = _get_flags(arguments, "device", "workers", "save_logs", "save_every", "logger")
    runner.run_study(study, directory, Options(**flags, slurm=slurm))
    _print_report(directory.path, arguments.format)
    if arguments.video:
        from tdtorch.studies.reporting.video import write_videos

        for video_path in write_videos(study, directory):
            print("wrote", video_path)


def _get_flags(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _parse_slurm_options(arguments: argparse.Namespace) -> dict[str, str] | None:
    pairs = [text.partition("=") for text in arguments.slurm or ()]
    if not all(value for _, _, value in pairs):
        raise ValueError("--slurm takes NAME=VALUE, such as partition=gpu time=8:00:00")
    if arguments.launcher == "slurm":
        return {name.lower().replace("_", "-"): value for name, _, value in pairs}
    if pairs:
        raise ValueError("--slurm needs --launcher slurm")
    return None


def _print_report(path: Path, figure_format: str) -> None:
    from tdtorch.studies.reporting.report import write_report
    from tdtorch.studies.storage.run_directory import RunDirectory

    print(write_report(RunDirectory(path), figure_format))


def _export_policy(arguments: argparse.Namespace) -> None:
    if arguments.out.suffix.lower() != ".pt2":  # which also protects the checkpoint from a typo
        raise ValueError(f"--out must end in .pt2, got {arguments.out}")
    from tdtorch.nn import load_policy
    from tdtorch.studies.experiments.user_code import import_factory

    references = _get_flags(arguments, "encoder", "actor_factory")
    factories = {name: import_factory(x) for name, x in references.items() if x is not None}
    method, seed = arguments.policy_method, arguments.policy_seed
    load_policy(arguments.checkpoint, method, seed, **factories).export(arguments.out)
    print("wrote", arguments.out)


def _evaluate_policy(arguments: argparse.Namespace) -> None:
    (policy,) = _load_policies(arguments, [arguments.policy]).values()
    from tdtorch.offline import evaluate

    _write_result(evaluate(arguments.logs, policy, **_get_log_options(arguments)), arguments)


def _rank_policies(arguments: argparse.Namespace) -> None:
    policies = _load_policies(arguments, arguments.policies)
    from tdtorch.offline import rank_policies

    _write_result(rank_policies(arguments.logs, policies, **_get_log_options(arguments)), arguments)


def _load_policies(arguments: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    # Checked before any work. The suffixes also protect the logs and the policy from a typo.
    for path, suffixes in ((arguments.json, ("json",)), (arguments.figure, _FIGURE_FORMATS)):
        if path and path.suffix.lower()[1:] not in suffixes:
            raise ValueError(f"{path} must end in .{' or .'.join(suffixes)}")
    from tdtorch._utils.validation import check_unique
    from tdtorch.offline.policy_loading import resolve_policy

    check_unique("policy", names)
    return {x: resolve_policy(x, arguments.policy_method, arguments.policy_seed) for x in names}


def _get_log_options(arguments: argparse.Namespace) -> dict[str, Any]:
    from tdtorch.studies.experiments.user_code import import_factory

    names = "gamma", "horizon", "method", "seed", "steps", "device", "time_limit", "log_prob"
    encoder = arguments.encoder and import_factory(arguments.encoder)
    return {**_get_flags(arguments, *names), "encoder": encoder}


def _write_result(result: Any, arguments: argparse.Namespace) -> None:
    print(result)
    if arguments.json:
        result.save_json(arguments.json)
    if arguments.figure:
        result.save_figure(arguments.figure)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected output is cp1252 on Windows
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _build_parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except (ValueError, OSError, FloatingPointError) as error:
        print("tdtorch: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tdtorch: stopped; repeat the command to resume", file=sys.stderr)
        return _INTERRUPTED_STATUS
    return 0


def run_program() -> NoReturn:
    """Run the command and exit, without the seconds that unloading torch's modules takes."""
    statuses: list[int] = []

    def exit_immediately() -> None:
        # A user's code may rely on finalization, as an unclosed file does.
        if statuses and not imports.imported_sources:
            with suppress(OSError):  # the interpreter then reports the failed flush
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(statuses[0])

    atexit.register(exit_immediately)  # registered first, so it runs after the libraries' handlers
    statuses.append(main())
    sys.exit(statuses[0])
