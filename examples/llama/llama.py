"""A tiny Llama, its data and its loss. Each plan_*.py beside it parallelises it in one way."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEAD, HIDDEN, LAYERS = 64, 32, 4, 48, 2
HEADS, KEY_HEADS = 8, 4
BATCH, LENGTH = 12, 8


def rotate(x):
    """Rotary positions, on (batch, heads, length, head)."""
    wide = torch.promote_types(x.dtype, torch.float32)
    rates = 100.0 ** -torch.linspace(0, 1, HEAD // 2, device=x.device, dtype=wide)
    angles = torch.arange(x.size(2), device=x.device, dtype=wide)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype) * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, HEADS * HEAD, bias=False)
        self.key = nn.Linear(WIDTH, KEY_HEADS * HEAD, bias=False)
        self.value = nn.Linear(WIDTH, KEY_HEADS * HEAD, bias=False)
        self.out = nn.Linear(HEADS * HEAD, WIDTH, bias=False)

    def forward(self, x):
        # The number of heads is left open, as a rank may hold only some.
        q, k, v = (part(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.query, self.key, self.value))
        k, v = (each.repeat_interleave(HEADS // KEY_HEADS, dim=1) for each in (rotate(k), v))
        mixed = F.scaled_dot_product_attention(rotate(q), k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm, self.attn, self.mlp_norm, self.mlp = Norm(), Attention(), Norm(), FeedForward()

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = Norm(), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def model():
    return Llama()


def batch(step):
    """conform seeds torch anew for each step, alike on every rank."""
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
    return tokens[:, :-1], tokens[:, 1:]


def split(batch, rank, world_size):
    return tuple(tensor.chunk(world_size)[rank] for tensor in batch)


def loss(model, tokens, targets):
    logits = model(tokens)
    return F.cross_entropy(logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)), targets.flatten())


def optimizer(parameters):
    """Float16 cannot hold AdamW's default epsilon."""
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, foreach=False)
