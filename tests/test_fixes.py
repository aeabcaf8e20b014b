import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed._functional_collectives as funcol

from conftest import PLANTED, ROOT, UNDER_TEST, conform, engine_for, torchrun
from harness import fixes
from harness._families.subject import Patch
from harness._known.control import run_on
from harness._run.probe import probe
from harness.fixes._dtensor_caches import forget_choices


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


def test_other_threads_key_their_compile_caches_on_the_fixes():
    with ThreadPoolExecutor(1) as thread:

        def tag():
            return thread.submit(lambda: torch.compiler.config.cache_key_tag).result()

        before = tag()
        with fixes.applied("stacked_gather"):
            assert tag() == before + "+stacked_gather"
        assert tag() == before


def test_dtensors_handlers_can_still_be_replaced(monkeypatch):
    from torch.distributed.tensor import DTensor

    forget_choices()
    monkeypatch.setattr(DTensor._op_dispatcher, "_custom_op_handlers", own := {})  # as context parallelism does
    assert DTensor._op_dispatcher._custom_op_handlers is own


@pytest.fixture(scope="module")
def on_a_thread(tmp_path_factory):
    with engine_for(tmp_path_factory.mktemp("thread"), preload=str(PLANTED / "program_thread.py")) as engine:
        yield engine


@pytest.mark.slow
@pytest.mark.parametrize("name", fixes.available())
def test_each_fix_applies_and_reverts_on_a_thread_that_has_used_dtensor(name, on_a_thread):
    known, plan, trainings = on_a_thread.known, on_a_thread.plan, on_a_thread.families["training"]
    entries = [e for e in known.in_force if e.fix == name and e.is_expected_on(plan.environment["torch"])]
    if not (entry := min(entries, key=lambda entry: entry.verdicts[0] in ("hang", "crash"), default=None)):
        pytest.skip("Gloo on this torch has no fault for it")
    (case,) = [each for each in trainings.shipped(plan) if Path(each.file).stem == entry.ops[0]] or [entry.witness]
    subject = on_a_thread.families[entry.family].subject(case)

    def verdict(mode, *applied):
        return run_on(on_a_thread.executor, on_a_thread.families, replace(subject, patch=Patch(applied)), mode, "once")

    mode = next(mode for mode in filter(entry.covers_mode, plan.modes) if verdict(mode).is_fault)
    assert [verdict(mode, name).is_fault, verdict(mode).is_fault] == [False, True]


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
