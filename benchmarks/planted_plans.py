"""Mistakes for the Llama's plans. Each is a change to a plan's text, with the place that a verdict must name first."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from harness._settings import shipped_plans


@dataclass(frozen=True)
class Mistake:
    plan: str
    old: str
    new: str
    place: str  # a glob for the first name in `where`
    shape: str = ""  # that the account must give


def _gradients(change: str, place: str, shape: str = "") -> Mistake:
    """In data parallel by hand. `change` is the body of the hook, which also has the parameter's `name`."""
    old = "        dist.all_reduce(parameter.grad)\n        parameter.grad /= world_size\n"
    name = "name = next(name for name, each in model.named_parameters() if each is parameter)"
    return Mistake(
        "data_by_hand", old, "".join(f"        {line}\n" for line in (name, *change.split("\n"))), place, shape
    )


def _but(name: str, instead: str, shape: str = "") -> Mistake:
    right = "dist.all_reduce(parameter.grad)\nparameter.grad /= world_size"
    return _gradients(f"if name == {name!r}:\n    {instead}\n    return\n{right}", name, shape)


def _then(plan: str, last: str, lines: str, place: str, shape: str = "") -> Mistake:
    """More lines before the plan's `return last`. They see its result as `done`."""
    body = "".join(f"    {line}\n" for line in (f"done = {last}", "import torch", *lines.split("\n"), "return done"))
    return Mistake(plan, f"    return {last}\n", body, place, shape)


_DDP = "DistributedDataParallel(model.to(device))"
_FSDP = "fully_shard(model, mesh=mesh)"
_TENSOR = "tensor_parallel(model.to(device), init_device_mesh(device.type, (world_size,)))"
_SEQUENCE = "sequence_parallel(model.to(device), init_device_mesh(device.type, (world_size,)))"
_ENTER = "            part.register_forward_pre_hook("
_LEAVE = "            part.register_forward_hook("
_RELABEL = """from torch.distributed.tensor import DTensor, Replicate
def relabel(p):
    p.grad = DTensor.from_local(p.grad.to_local(), p.device_mesh, [Replicate()], run_check=False)
model.layers[0].mlp_norm.weight.register_post_accumulate_grad_hook(relabel)"""
_LOCAL_CLIP = """

def optimizer(parameters):
    import torch
    def clip(*_):
        grads = [getattr(p.grad, "_local_tensor", p.grad) for p in parameters]
        norm = torch.stack([each.norm() for each in grads]).norm()
        for each in grads:
            each.mul_((0.1 / norm).clamp(max=1))
    made = torch.optim.SGD(parameters, 10.0)
    made.register_step_pre_hook(clip)
    return made


def modules_to_compile"""

MISTAKES = {
    "one_gradient_not_reduced": _but("layers.0.attn_norm.weight", "pass", "never reduced"),
    "embedding_not_reduced": _but("embed.weight", "pass", "never reduced"),
    "one_gradient_summed": _but("layers.1.mlp.up.weight", "dist.all_reduce(parameter.grad)", "2 times too large"),
    "one_gradient_by_max": _but("layers.0.attn.key.weight", "dist.all_reduce(parameter.grad, dist.ReduceOp.MAX)"),
    "one_gradient_broadcast": _but("layers.1.attn.out.weight", "dist.broadcast(parameter.grad, 0)"),
    "all_gradients_summed": _gradients("dist.all_reduce(parameter.grad)", "*.weight", "2 times too large"),
    "all_divided_twice": _gradients(
        "dist.all_reduce(parameter.grad)\nparameter.grad /= world_size**2", "*.weight", "2 times too small"
    ),
    "a_copy_is_reduced": _gradients("dist.all_reduce(parameter.grad / world_size)", "*.weight", "never reduced"),
    "last_row_not_reduced": _but("head.weight", "dist.all_reduce(parameter.grad[:-1].div_(world_size))"),
    "ddp_never_syncs": _then("ddp", _DDP, "done.require_backward_grad_sync = False", "*.weight", "never reduced"),
    "ddp_hook_sums": _then(
        "ddp",
        _DDP,
        "def summing(state, bucket):\n"
        "    work = torch.distributed.all_reduce(bucket.buffer(), async_op=True)\n"
        "    return work.get_future().then(lambda future: future.value()[0])\n"
        "done.register_comm_hook(None, summing)",
        "*.weight",
        "2 times too large",
    ),
    "ddp_ignores_a_parameter": Mistake(
        "ddp",
        "    return D",
        '    model._ddp_params_and_buffers_to_ignore = ["norm.weight"]\n    return D',
        "norm.weight",
    ),
    "replicas_start_apart": _then(
        "data_by_hand",
        "model",
        "torch.manual_seed(dist.get_rank())\nmodel.head.reset_parameters()",
        "head.weight",
        "different between replicas",
    ),
    "fsdp_averaged_again": _then(
        "fsdp",
        _FSDP,
        "def average(p):\n    p.grad /= world_size\n"
        "model.layers[0].mlp.gate.weight.register_post_accumulate_grad_hook(average)",
        "layers.0.mlp.gate.weight",
        "2 times too small",
    ),
    "fsdp_block_never_syncs": _then(
        "fsdp", _FSDP, "model.layers[1].set_requires_gradient_sync(False)", "layers.1.*", "missing"
    ),
    "fsdp_ignores_a_parameter": Mistake(
        "fsdp",
        _FSDP,
        "fully_shard(model, mesh=mesh, ignored_params={model.norm.weight})",
        "norm.weight",
        "never reduced",
    ),
    "fsdp_clips_by_its_own_shard": Mistake("fsdp", "\n\ndef modules_to_compile", _LOCAL_CLIP, "*.weight"),
    "checkpoint_detaches": Mistake(
        "checkpointed",
        "    return plan_fsdp",
        "    model.embed.register_forward_hook(lambda _, inputs, output: output.detach().requires_grad_())\n"
        "    return plan_fsdp",
        "embed.weight",
        "missing",
    ),
    "tensor_ranks_get_other_data": Mistake("tensor", "model, optimizer\n", "model, optimizer, split\n", "embed"),
    "tensor_scales_heads_by_local_width": _then(
        "tensor",
        _TENSOR,
        "model.layers[1].attn.query.register_forward_hook(lambda _, inputs, output: output * world_size**0.5)",
        "layers.1.attn.query",
    ),
    "sequence_norm_not_reduced": _then("sequence", _SEQUENCE, _RELABEL, "layers.0.mlp_norm.weight", "never reduced"),
    "sequence_shards_swapped": _then(
        "sequence",
        _SEQUENCE,
        "model.layers[1].attn.register_forward_pre_hook(lambda _, x: x[0].full_tensor().roll(4, 1))",
        "layers.1.attn*",
    ),
    "forward_not_reduced": Mistake(
        "tensor_by_hand", _LEAVE, f"            if part is not model.layers[1].mlp:\n    {_LEAVE}", "layers.1.mlp"
    ),
    "backward_not_reduced": Mistake(
        "tensor_by_hand",
        _ENTER,
        f"            if part is not model.layers[1].attn:\n    {_ENTER}",
        "layers.1.attn_norm*",
        "never reduced",
    ),
    "forward_averaged": Mistake(
        "tensor_by_hand", "Leave.apply(output)", "Leave.apply(output) / world_size", "layers.0.attn"
    ),
    "backward_reduced_twice": Mistake(
        "tensor_by_hand", "        return gradient\n", "        return summed(gradient)\n", "layers.1.mlp*", "too large"
    ),
    "rows_cut_in_reverse": Mistake(
        "tensor_by_hand", "[dist.get_rank()]", "[-1 - dist.get_rank() if dim else dist.get_rank()]", "layers.0.attn*"
    ),
    "every_rank_takes_the_first_shard": _then(
        "tensor_by_hand", "model", "dist.broadcast(model.layers[0].mlp.up.weight.data, 0)", "layers.0.mlp.up.weight"
    ),
    "mesh_axes_confused_2d": Mistake("fsdp_sequence_2d", "rank // 2, world", "rank % 2, world", "embed"),
    "unlike_shards_averaged_2d": _then(
        "fsdp_sequence_2d",
        "sharded",
        "def average(p):\n    torch.distributed.all_reduce(p.grad.to_local().div_(world_size))\n"
        "model.layers[1].attn.value.weight.register_post_accumulate_grad_hook(average)",
        "layers.1.attn.value.weight",
    ),
}


def write(folder: Path, names: list[str]) -> list[Path]:
    """The files of these mistakes, beside a copy of the plans."""
    shutil.copytree(shipped_plans(), folder, dirs_exist_ok=True)
    for name in names:
        mistake = MISTAKES[name]
        text = (folder / f"plan_{mistake.plan}.py").read_text()
        assert text.count(mistake.old) == 1, name
        (folder / f"{name}.py").write_text(text.replace(mistake.old, mistake.new))
    return [folder / f"{name}.py" for name in names]
