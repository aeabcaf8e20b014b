"""The flags that `conform run`, `check`, `replay` and `pytest --conform` share."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from harness._backends import DEVICES
from harness._config import parse_setting
from harness._errors import ConformError
from harness._modes import MODES
from harness._settings import PROFILES, STEPS, TRAINING_DTYPES, Options


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise ConformError(f"{message}; see `{self.prog} --help`")


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", text.strip())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 10m or 1h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[match[2]]


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _setting(text: str) -> str:
    try:
        parse_setting(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from error
    return text


def _modes(text: str) -> list[str]:
    modes = _names(text)
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise argparse.ArgumentTypeError(f"unknown mode {unknown[0]!r} (choose from {', '.join(MODES)})")
    return modes


def _sizes(text: str) -> list[int]:
    return [_count(size) for size in text.split(",")]


def _jobs(text: str) -> str:
    return text if text in ("auto", "0") else str(_count(text))


def _shard(text: str) -> list[int]:
    parts = [_count(part) for part in text.split("/")]
    if len(parts) != 2 or parts[0] > parts[1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N")
    return parts


def add_file_flag(parser: argparse.ArgumentParser) -> None:
    text = "your copy of a file that a stored run checked; may be repeated"
    parser.add_argument("--file", dest="own_files", action="append", metavar="PATH", help=text)


def add_bisect_flags(parser: argparse.ArgumentParser) -> None:
    """Those that name code, which is never taken from a run folder."""
    text = "as for replay, if the run had it"
    for flag, value in (("--cases", "DIR"), ("--known", "FILE"), ("--preload", "FILE")):
        parser.add_argument(flag, metavar=value, help=text)
    parser.add_argument("--config", type=_setting, action="append", metavar="NAME=VALUE", help=text)
    add_file_flag(parser)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=DEVICES, help="default: cpu")
    add("--backend", metavar="NAME", help="the c10d backend; default: gloo on cpu, nccl on cuda")
    add("--python", metavar="PATH", help="the interpreter whose torch is tested")
    add("--world-sizes", type=_sizes, metavar="2,3")
    add("--modes", type=_modes, metavar="eager,aot_eager,inductor")
    add(
        "--families",
        type=_names,
        metavar="collective,dataflow,dtensor",
        help="the kinds of program to search, or training; default: all, and training in the nightly profile",
    )
    add("--passes", type=_names, metavar="NAME,...", help="the compiler's passes to test; default: all that run here")
    add(
        "--config", type=_setting, action="append", metavar="NAME=VALUE", help="set an option of torch; may be repeated"
    )
    add("-k", dest="keyword", metavar="EXPR", help="select operations, as in pytest")
    add("-n", dest="jobs", type=_jobs, metavar="N", help="parallel runs, or auto")
    add("--profile", choices=list(PROFILES), default="quick")
    add("--budget", type=duration, metavar="10m", help="search for this long")
    add("--seed", type=int, metavar="N")
    add("--timeout", type=duration, metavar="SECONDS", help="for one program, not counting compiles")
    add("--fix", action="store_true", help="apply the reference fixes in the workers")
    add("--strict", action="store_true", help="ignore known.toml")
    add("--preload", metavar="FILE", help="run this in every worker first")
    add("--baseline", metavar="RELEASE|PYTHON|none", help="the build on which a failure must not show, to be new")
    add("--baseline-preload", metavar="FILE", help="run this in every worker of the control build first")
    add("--cases", metavar="DIR", help="case files to use instead of the shipped ones")
    add("--known", metavar="FILE", help="default: known.toml beside the case files")
    add("--cases-from", metavar="RUN", help="rerun exactly the cases of a stored run")
    add("--carry", action="append", metavar="RUN", help="also replay that run's new findings and its backlog")
    add_file_flag(parser)
    add("--out", metavar="DIR", help="default: a new folder in reports/")
    add("--shard", type=_shard, metavar="I/N", help="run part I of N")
    add("--nnodes", type=_count, default=1, metavar="N", help="machines, this one included")
    add("--nproc-per-node", type=_count, metavar="N")
    add("--listen", metavar="HOST:PORT", help="where the other machines reach this one")


def add_check_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE.py", help="a training file or a program file")
    parser.add_argument("--steps", type=_count, default=STEPS, metavar="N", help=f"to train for; default: {STEPS}")
    parser.add_argument("--dtype", choices=TRAINING_DTYPES, help="cast a training file's model and batches to this")
    add_run_flags(parser)


def to_options(arguments: argparse.Namespace) -> Options:
    return Options(**{f.name: getattr(arguments, f.name) for f in fields(Options) if hasattr(arguments, f.name)})


def parse_run_flags(flags: Sequence[str]) -> Options:
    parser = Parser(prog="conform run")
    add_run_flags(parser)
    return to_options(parser.parse_args(flags))
