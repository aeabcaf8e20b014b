import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed._functional_collectives as funcol

from conftest import ROOT, UNDER_TEST, conform, torchrun
from harness import fixes
from harness._run.probe import probe


def state():
    return dict(vars(funcol)), dict(funcol.traceable_collective_remaps), torch.compiler.config.cache_key_tag


def test_apply_is_idempotent_and_revert_restores_torch():
    fixes.apply(), fixes.revert()  # lazy imports may add names
    before = state()
    report = fixes.apply()
    patched = state()
    assert patched != before
    assert {*report.applied, *report.skipped} == set(fixes.available())
    assert fixes.apply() == report
    assert state() == patched
    fixes.revert()
    assert state() == before


def test_a_block_keeps_earlier_fixes():
    with fixes.applied("stacked_gather"):
        outer = state()
        with fixes.applied() as report:
            assert "checked_outputs" in report.applied
        assert state() == outer


def test_unexpected_internals_are_refused_whole(monkeypatch):
    monkeypatch.setattr(funcol, "all_to_all_inplace", lambda other: None)
    before = funcol.all_gather_tensor_inplace
    with pytest.raises(fixes.UnexpectedTorch, match=r"checked_outputs.*all_to_all_inplace"):
        fixes.apply()
    assert funcol.all_gather_tensor_inplace is before
    with pytest.raises(ValueError, match="stacked_gather"):
        fixes.apply("stacked")


def test_gloos_fixes_leave_other_groups_their_own_methods():
    group = torch.distributed.ProcessGroup(0, 1)
    own = group.allreduce.__func__
    with fixes.applied():
        assert group.allreduce.__func__ is own


def test_the_scalar_gather_is_there_for_cuda_and_gloos_kernels_are_not():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    with fixes.applied():
        assert has("_c10d_functional::all_gather_into_tensor_coalesced", "CUDA")
        assert [has("_c10d_functional::all_reduce", key) for key in ("CPU", "CUDA")] == [True, False]


def test_a_python_group_keeps_the_error_of_a_method_that_it_lacks():
    class Group(torch.distributed.ProcessGroup):
        pass

    with fixes.applied(), pytest.raises(RuntimeError, match="No backend"):
        Group(0, 1).allreduce([torch.ones(2)], torch.distributed.AllreduceOptions())


@pytest.mark.slow
def test_the_exported_module_under_plain_torchrun(tmp_path):
    assert conform("fix", "--export", tmp_path / "collective_fixes.py").code == 0
    (tmp_path / "harness.py").write_text("raise ImportError('the export must stand alone')")
    shutil.copy(ROOT / "tests" / "fixed_gather.py", tmp_path)
    done = torchrun(tmp_path / "fixed_gather.py", cwd=tmp_path, python=UNDER_TEST)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_tensor_parallel_training_matches_one_process():
    done = torchrun(ROOT / "examples" / "tensor_parallel.py")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "matches" in done.stdout


@pytest.mark.slow
def test_patches_apply_and_pass_their_own_tests(tmp_path):
    installed = Path(probe(UNDER_TEST, "cpu", None, None)["torch_path"])
    subprocess.run(["cp", "-rs", installed, tmp_path], check=True)
    target = tmp_path / "torch" / "distributed" / "_functional_collectives.py"
    source = target.read_text()
    target.unlink()
    target.write_text(source)
    env = {"GLOO_SOCKET_IFNAME": "lo", "PATH": "/usr/bin:/bin"}
    (tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {UNDER_TEST} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    for name in ("stacked_gather", "stacked_reduce_scatter"):
        patch = conform("fix", "--diff", name, "--python", tmp_path / "python").out
        subprocess.run(["patch", "-p1"], input=patch, text=True, cwd=tmp_path, check=True)
        done = subprocess.run(
            [tmp_path / "python", tmp_path / f"test/distributed/test_{name}.py"],
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
