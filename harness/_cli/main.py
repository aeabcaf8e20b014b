"""Parses the command line and turns bad input into one line and exit code 2."""

import argparse
import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module

from harness._backends import DEVICES
from harness._cli.options import Parser, add_bisect_flags, add_check_flags, add_run_flags, duration, to_options
from harness._errors import ConformError


def _parser() -> Parser:
    parser = Parser(
        prog="conform",
        description="Checks PyTorch's collectives against their documentation, in eager and compiled.",
        epilog="Exit code: 1 with a new finding or a regression; else 2 if it could not do all that was asked; else 0.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    add_run_flags(command("run", "search for faults"))
    add_check_flags(command("check", "check training steps or programs of your own"))
    replay = command("replay", "run one case or finding again")
    replay.add_argument("run", metavar="RUN")
    replay.add_argument("only", metavar="ID")
    add_run_flags(replay)

    report = command("report", "rebuild a report; several runs give a matrix, and shards are merged")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="DIR", help="for several runs; default: a new folder in reports/")
    diff = command("diff", "what regressed, what was fixed and what is no longer covered")
    diff.add_argument("old", metavar="OLD")
    diff.add_argument("new", metavar="NEW")
    diff.add_argument("--out", metavar="DIR", help="for diff.html and diff.md; default: NEW")
    matrix = command("matrix", "run devices x torch releases, and write one index page")
    matrix.add_argument("file", nargs="?", default="nightly.toml", metavar="FILE")
    matrix.add_argument("--budget", type=duration, metavar="10m", help="for each run, instead of the file's")
    matrix.add_argument("--only", metavar="GLOB", help="only the rows with such a name; commas separate globs")
    matrix.add_argument("--job", default="", metavar="ID", help="a night is not compared with those of the same ID")
    matrix.add_argument("--collect", metavar="DIR", help="run nothing; index the nights in DIR, into --out")
    matrix.add_argument("--history", metavar="DIR", help="with --collect: earlier joined nights, for the trend")
    matrix.add_argument("--out", default="reports/nightly", metavar="DIR", help="holds a folder for each night")
    bisect = command("bisect", "find the first torch release with a finding")
    bisect.add_argument("run", metavar="RUN")
    bisect.add_argument("id", metavar="ID")
    bisect.add_argument("--good", required=True, metavar="VERSION")
    bisect.add_argument("--bad", required=True, metavar="VERSION")
    add_bisect_flags(bisect)
    doctor = command("doctor", "list what can run on this machine")
    doctor.add_argument("--python", metavar="PATH")
    doctor.add_argument("--device", choices=DEVICES, help="only this one; default with --deep: cpu")
    doctor.add_argument("--deep", action="store_true", help="try what conform assumes of it, in under 8 minutes")
    deep = {
        "--backend": "NAME",
        "--preload": "FILE",
        "--baseline": "BUILD",
        "--baseline-preload": "FILE",
        "--out": "DIR",
    }
    for flag, value in deep.items():
        doctor.add_argument(flag, metavar=value, help="with --deep, as for run")
    env = command("env", "build and cache the environment of a torch release, and print its interpreter")
    env.add_argument("torch", nargs="?", metavar="VERSION", help="a release, or nightly")
    env.add_argument("--device", choices=DEVICES, default="cpu")
    fix = command("fix", "list, export or diff the reference fixes")
    action = fix.add_mutually_exclusive_group(required=True)
    action.add_argument("--list", action="store_true")
    action.add_argument("--export", metavar="FILE", help="write them as one module")
    action.add_argument("--diff", metavar="NAME", help="print one as a patch against the torch under test")
    fix.add_argument("--python", metavar="PATH")
    return parser


def _dispatch(arguments: argparse.Namespace) -> int:
    if arguments.command not in ("run", "check", "replay"):
        code: int = import_module(f"harness._cli.{arguments.command}").main(arguments)
        return code
    from harness._cli.run import run

    options = to_options(arguments)
    return run(replace(options, cases_from=arguments.run) if arguments.command == "replay" else options)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a title may hold what the locale cannot print
    try:
        return _dispatch(_parser().parse_args(argv))
    except ConformError as error:
        print(f"conform: {' '.join(str(error).split())}", file=sys.stderr)
    except KeyboardInterrupt:
        print("conform: interrupted", file=sys.stderr)
    except Exception:
        sys.excepthook(*sys.exc_info())  # a bug of ours must not exit 1, which means a finding
    return 2
