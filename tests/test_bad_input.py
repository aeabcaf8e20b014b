import os

import pytest

from harness._cli.main import main


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --device mars", "mars"),
        ("run --modes eager,fast", "fast"),
        ("run --modes openxla", "does not exist on gloo"),
        ("run --frobnicate", "--frobnicate"),
        ("run -k no_such_op", "selects nothing"),
        ("run -k dtensor.tom", "selects nothing"),  # it is only in the name of dtensor.toml
        ("run -k (barrier)or(all_gahter)", "'all_gahter' selects nothing; did you mean all_gather?"),
        ("run -k (", "selects nothing"),
        ("run --python /no/python", "/no/python"),
        ("run --python /bin/true", "could not load torch"),
        ("run --world-sizes 0", "'0'"),
        ("run --world-sizes 999", "limit"),
        ("run --budget soon", "soon"),
        ("run --shard 3/2", "3/2"),
        ("run --preload absent.py", "absent.py"),
        ("run --baseline 2.16", "in full"),
        ("run --baseline nightly", "no fixed build"),
        ("run --baseline /no/python", "give --baseline"),
        ("run --baseline-preload absent.py", "absent.py"),
        ("run --baseline none --baseline-preload empty.py", "leave one"),
        ("run --cases absent", "not a folder"),
        ("run --known broken.toml", "broken.toml is not valid TOML"),
        ("run --out full", "not an empty folder"),
        ("run --out full/keep/below", "cannot write"),
        ("run --device tpu", "no TPU"),
        ("run --nnodes 2", "--listen"),
        ("check absent.py", "absent.py"),
        ("check huge.py", "limit of 16 MB"),
        ("run --known huge.py", "limit of 16 MB"),
        ("check empty.py", "no `inputs`"),
        ("replay full x", "not a run folder"),
        ("matrix broken.toml", "not valid TOML"),
        ("env 2.9", "in full"),
        ("fix --diff nothing", "stacked_gather"),
        ("fix --export full/keep", "not an earlier export"),
    ],
)
def test_one_line_and_exit_2(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))
    (tmp_path / "broken.toml").write_text("[[fault]\n")
    (tmp_path / "empty.py").touch()
    with (tmp_path / "huge.py").open("wb") as huge:
        huge.truncate(17 << 20)
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "keep").write_text("mine")
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (tmp_path / "full" / "keep").read_text() == "mine"
    assert not (tmp_path / "reports").exists()


def test_inductor_without_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["run"]) == 2
    assert "C++ compiler" in capsys.readouterr().err
