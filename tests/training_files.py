"""Small training files, right and wrong. Each is `BASE` with some of its functions defined again."""
# ruff: noqa: E501

BASE = """from collections import OrderedDict
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
def layers(**more):
    return nn.Sequential(OrderedDict(up=nn.Linear(6, 12), norm=nn.LayerNorm(12), **more, down=nn.Linear(12, 6)))
def model(): return layers(act=nn.GELU())
def batch(step): return torch.randn(12, 6), torch.randn(12, 6)
def split(batch, rank, world_size): return [each.chunk(world_size)[rank] for each in batch]
def loss(model, x, y): return (model(x) - y).square().mean()
def parallelize(model, world_size, device): return DDP(model.to(device))
def average(p):
    dist.all_reduce(p.grad)
    p.grad /= dist.get_world_size()
def by_hand(model, **odd):
    for name, p in model.named_parameters():
        p.register_post_accumulate_grad_hook(odd.get(name.replace(".", "_"), average))
    return model
"""
PLAN = "def parallelize(model, world_size, device):\n    {}\n"
WHOLE_BATCH = "del split\n"
TENSOR = WHOLE_BATCH + PLAN.format(
    "styles = {'0': ColwiseParallel(), '2': RowwiseParallel()}\n"
    "    return parallelize_module(model.to(device), init_device_mesh(device.type, (world_size,)), styles)"
)
MLP = "def model(): return nn.Sequential(nn.Linear(6, {0}), nn.ReLU(), nn.Linear({0}, 6))\n"
MIXED = "fully_shard(model.to(device), mp_policy=MixedPrecisionPolicy(torch.bfloat16), mesh=init_device_mesh(device.type, (world_size,)))"
IN_OPTIMIZER = PLAN.format("return model.to(device)") + (
    "def optimizer(parameters):\n"
    "    made = torch.optim.SGD(parameters, 0.1)\n"
    "    made.register_step_pre_hook(lambda *_: [average(p) for p in parameters[{}:]] and None)\n"
    "    return made\n"
)
CLIPPED = (
    "def optimizer(parameters):\n"
    "    made = torch.optim.SGD(parameters, 0.1)\n"
    "    made.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(parameters, 0.01)] and None)\n"
    "    return made\n"
)
CUT = (
    WHOLE_BATCH
    + MLP.format(12)
    + """def cut(module, name, dim):
    setattr(module, name, nn.Parameter(getattr(module, name).detach().movedim(dim, 0)[dist.get_rank()::2].movedim(0, dim).clone()))
class Summed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_reduce(x := x.clone())
        return x
    backward = staticmethod(lambda _, g: g)
def parallelize(model, world_size, device):
    model.to(device)
    cut(model[0], "weight", 0), cut(model[0], "bias", 0), cut(model[2], "weight", 1)
    model[2].forward = lambda x: Summed.apply(x @ model[2].weight.T{}) {}
    return model
"""
)
TIED = "def model():\n    made = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))\n    made[2].weight = made[0].weight\n    return made\n"

RIGHT = {
    "ddp": "",
    "adam_with_a_gradient_of_noise": "def model(): return layers(soft=nn.Softmax(-1))\n"
    "def optimizer(parameters): return torch.optim.AdamW(parameters, 0.1)\n",
    "uneven_tensor_shards": MLP.format(13) + TENSOR.replace("Parallel()", "Parallel(use_local_output=False)", 1),
    "mixed_precision": PLAN.format(f"return {MIXED}"),
    "declared_precision": "mixed_precision = torch.bfloat16\n"
    + PLAN.format("return by_hand(model, up_weight=lambda p: [p.grad.copy_(p.grad.bfloat16()), average(p)][1])"),
    "reduced_in_the_optimizer": IN_OPTIMIZER.format(0),
    "clipped": CLIPPED,
    "interleaved_shards": CUT.format("", "+ model[2].bias"),
    "tied": TIED,
    "frozen": "def model():\n    made = layers()\n    made.up.requires_grad_(False)\n    return made\n",
    "own_dtype": "def loss(model, x, y): return (model(x).float() @ torch.ones(6, 6, device=x.device) - y).square().mean()\n"
    "def model():\n    made = layers()\n    made.register_forward_pre_hook(lambda _, x: x[0].float())\n    return made\n",
    "gradient_of_data_alone": "def model(): return nn.Sequential(nn.Linear(6, 1), nn.Linear(1, 1))\n"
    "def loss(model, x, y): return (model(x) * y[:, :1]).mean()\n",
    "imports_a_neighbour": "from neighbour import model\n",
    "graph_break": "def loss(model, x, y):\n    out = model(x)\n    print(end='')\n    return (out - y).square().mean()\n"
    + PLAN.format("return by_hand(model.to(device))"),
}
# With the first name in `where`, and words of the message.
WRONG = {
    "forgotten": (PLAN.format("return by_hand(model, norm_weight=lambda p: None)"), "norm.weight", "never reduced"),
    "summed": (
        PLAN.format("return by_hand(model, up_bias=lambda p: dist.all_reduce(p.grad))"),
        "up.bias",
        "exactly 2 times too large (the world size)",
    ),
    "summed_and_clipped": (
        CLIPPED + "def average(p): dist.all_reduce(p.grad)\n" + PLAN.format("return by_hand(model)"),
        "down.bias",
        "2 times too large",
    ),
    "slightly_off": (
        PLAN.format("return by_hand(model, up_weight=lambda p: [p.grad.mul_(1.0001), average(p)][1])"),
        "up.weight",
        "times the right one",
    ),
    "undeclared_precision": (RIGHT["declared_precision"].partition("\n")[2], "up.weight", "off"),
    "mixed_and_halved": (
        PLAN.format(f"model.register_forward_hook(lambda _, x, y: y / 2 + y.detach() / 2)\n    return {MIXED}"),
        "down.bias",
        "2 times too small",
    ),
    "optimizer_forgets_one": (IN_OPTIMIZER.format(1), "up.weight", "never reduced"),
    "bias_on_every_rank": (CUT.format(" + model[2].bias", ""), "2", "the loss is off"),
    "float_labels": (
        "def batch(step): return torch.randn(12, 6), torch.randint(1, 6, (12,)).float()\n"
        "def loss(model, x, y): return nn.functional.cross_entropy(model(x), y.long())\n"
        + PLAN.format("return by_hand(model, up_weight=lambda p: [p.grad.mul_(1.01), average(p)][1])"),
        "up.weight",
        "1.01 times",
    ),
    "accumulated_inside_the_loss": (
        "def loss(model, x, y):\n    model(x).mean().backward()\n    return (model(x) - y).square().mean()\n"
        + PLAN.format("return by_hand(model, up_weight=lambda p: [p.grad.mul_(1.01), average(p)][1])"),
        "up.weight",
        "the gradient of up.weight",
    ),
    "compares_with_a_label": (
        "def batch(step): return torch.randn(12, 6), torch.randint(2, (12, 6)) * 0.3\n"
        "def loss(model, x, y): return (model(x) - (y > 0.2999999).float() - (y == y.max()).float()).square().mean()\n"
        + PLAN.format("return by_hand(model, up_weight=lambda p: [p.grad.mul_(1.01), average(p)][1])"),
        "up.weight",
        "1.01 times",
    ),
    "replicas_drift": (
        PLAN.format(
            "return by_hand(model, up_bias=lambda p: [average(p), p.grad.mul_(1 + 6e-7 * dist.get_rank())][0])"
        ),
        "up.bias",
        "different between replicas",
    ),
    "untied": (
        TIED + PLAN.format("model[2].weight = nn.Parameter(model[2].weight.detach().clone())\n    return DDP(model)"),
        "2.weight",
        "off",
    ),
    "local_batch_norm": ("def model(): return layers(batch=nn.BatchNorm1d(12))\n", "batch", "the loss is off"),
    "only_in_step_three": (
        "seen = []\ndef late(p):\n    seen.append(p)\n    if len(seen) < 3: average(p)\n"
        + PLAN.format("return by_hand(model, up_weight=late)"),
        "up.weight",
        "step 3",
    ),
    "not_a_number": (
        PLAN.format("return by_hand(model, up_bias=lambda p: [p.grad.fill_(torch.nan)] and None)"),
        "up.bias",
        "NaN",
    ),
    "patches_the_class": (
        PLAN.format("nn.GELU.forward = lambda self, x: x.relu()\n    return DDP(model)"),
        "act",
        "the loss is off",
    ),
    "never_updated": (
        "def optimizer(parameters): return torch.optim.SGD(parameters[dist.get_world_size() > 1:], 0.1)\n",
        "up.weight",
        "never updated",
    ),
    "view_updated": (
        "class Scale(nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n        self.gain = nn.Parameter(torch.ones(6))\n"
        "    def forward(self, x): return (x * self.gain).view(-1, 2, 3)\n"
        "model = Scale\n"
        "def loss(model, x, _): return model(x).add_(1).square().mean()\n"
        + PLAN.format("return fully_shard(model, mesh=init_device_mesh('cpu', (world_size,)))"),
        "gain",
        "missing",
    ),
}
UNJUDGED = {
    "dropout": ("def model(): return layers(drop=nn.Dropout(0.1))\n", "draws random numbers (aten.bernoulli_"),
    "own_generator": (
        "chance = torch.Generator()\ndef loss(model, x, y): return (model(x) - torch.rand(6, generator=chance)).mean()\n",
        "at own_generator.py:",
    ),
    "python_random": ("import random\ndef loss(model, x, y): return model(x).mean() * random.random()\n", "random"),
    "diverges": ("def loss(model, x, y): return (model(x) * 1e38).square().mean()\n", "NaN or infinity in step 1"),
    "no_scalar": ("def loss(model, x, y): return model(x) - y\n", "return the mean over the batch"),
    "no_parameters": ("def model(): return nn.Tanh()\n", "no parameter to train"),
    "returns_nothing": (PLAN.format("DDP(model)"), "`parallelize` returns NoneType"),
    "bad_plan": (PLAN.format("return model.missing"), "in `parallelize` (AttributeError"),
    "bad_loss": ("def loss(model, x): return model(x).mean()\n", "fails in one process (TypeError"),
    "other_batches": ("def batch(step): return [torch.full((4, 6), 1.0 * dist.get_rank())] * 2\n", "other data on"),
    "drops_a_layer": (PLAN.format("del model.norm\n    return DDP(model)"), "no rank has the parameter norm.weight"),
    "renames": (PLAN.format("model.extra = nn.Parameter(torch.ones(1))\n    return model"), "makes a parameter extra"),
}


def write(folder, sources):
    folder.mkdir(exist_ok=True)
    (folder / "neighbour.py").write_text("from torch import nn\ndef model(): return nn.Linear(6, 6)\n")
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(BASE + (source if isinstance(source, str) else source[0]))
    return [folder / f"{name}.py" for name in sources]
