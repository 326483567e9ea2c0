"""Small models, which need no download."""

import collections

import torch
from torch import nn

from tensorbus.torch._models._slots import Slots

Rotation = collections.namedtuple("Rotation", "cosines sines")


class Knotty(nn.Module):
    """It keeps tensors in each way that a module can. The seed gives their values."""

    def __init__(self, seed=0, width=8):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(16, width)
        self.head = nn.Linear(width, 16, bias=False)
        self.head.weight = self.embedding.weight
        fused = torch.randn(3 * width, width)
        self.query = nn.Parameter(fused[:width].t())
        self.key = nn.Parameter(fused[width : 2 * width], requires_grad=False)
        self.norm = nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(0.5)
        self.register_buffer("value", fused[2 * width + 1 :: 2])
        self.register_buffer("mask", torch.rand(width) > 0.3, persistent=False)
        self.scale = torch.rand(width)
        self.tables = {"rotations": [Rotation(torch.rand(width), torch.rand(width))]}

    def forward(self, tokens):
        rotation = self.tables["rotations"][0]
        hidden = self.embedding(tokens) @ self.query @ self.key * self.mask * self.scale + self.value.sum(0)
        return self.head(self.dropout(self.norm(hidden * rotation.cosines + rotation.sines)))


def knotty_skeleton():
    return Knotty(seed=99)


def tensors_of(module):
    return {key: slot.tensor for key, slot in Slots(module).tensors.items()}


def assert_same_module(module, original):
    def traits(tensor):
        return type(tensor), tensor.dtype, tensor.stride(), tensor.storage_offset(), tensor.requires_grad

    tensors, originals = tensors_of(module), tensors_of(original)
    assert tensors.keys() == originals.keys()
    for key, tensor in tensors.items():
        assert traits(tensor) == traits(originals[key]), key
        assert torch.equal(tensor, originals[key]), key
    assert [part.training for part in module.modules()] == [part.training for part in original.modules()]
    assert module.state_dict().keys() == original.state_dict().keys()


def save_tiny_gpt2(folder, seed=0, positions=64):
    """With a tokenizer that has one token for each byte."""
    import tokenizers  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    torch.manual_seed(seed)
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": positions}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return folder
