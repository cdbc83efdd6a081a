"""Models with their data and loss, for tests and benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


@dataclass
class Workload:
    model: nn.Module
    batch: Callable[[], tuple]
    loss: Callable


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5000, 256)
        self.lstm = nn.LSTM(256, 512, num_layers=2, batch_first=True)
        self.head = nn.Linear(512, 1000)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def build_mlp(device, batch_size=2048):
    widths = [1000, 3000, 1500, 1500, 700]
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(700, 10)).to(device)
    return Workload(model, make_image_loader((batch_size, 1000), device), functional.cross_entropy)


def build_resnet(device, batch_size=32):
    import torchvision

    model = torchvision.models.resnet18().to(device)
    return Workload(model, make_image_loader((batch_size, 3, 224, 224), device), functional.cross_entropy)


def build_lstm(device, batch_size=64):
    return Workload(Tagger().to(device), make_token_loader((batch_size, 100), device), compute_token_loss)


def build_gpt2(device, batch_size=4):
    import transformers

    with torch.device(device):
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=4, vocab_size=8000, eos_token_id=0, bos_token_id=0)
        )
    return Workload(
        model,
        make_token_loader((batch_size, 512), device),
        lambda output, labels: compute_token_loss(output.logits, labels),
    )


def build_transformer(device, batch_size=8):
    with torch.device(device):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 12)
        model = nn.Sequential(nn.Embedding(1000, 256), encoder, nn.Linear(256, 1000))
    return Workload(model, make_token_loader((batch_size, 128), device), compute_token_loss)


def train(workload, optimizer, steps, *, autocast=False):
    for _ in range(steps):
        inputs, labels = workload.batch()
        with torch.autocast(inputs.device.type, enabled=autocast):
            loss = workload.loss(workload.model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def make_image_loader(shape, device):
    return lambda: (torch.randn(shape, device=device), torch.zeros(shape[0], dtype=torch.long, device=device))


def make_token_loader(shape, device):
    return lambda: (
        torch.ones(shape, dtype=torch.long, device=device),
        torch.ones(shape, dtype=torch.long, device=device),
    )


def compute_token_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
