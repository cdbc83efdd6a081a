"""Small models that reproduce memory problems, and accessors for the resulting findings."""

import re
from contextlib import suppress

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpumem_magic as gm

_UNIT_BYTES = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


class Encoder(nn.Module):
    def __init__(self, depth=4, width=256, *, use_checkpointing=False):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, 10)
        self.use_checkpointing = use_checkpointing

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.use_checkpointing else block(x)
        return self.head(x)


def create_wide_model(width=4096):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).cuda()


def create_batch(batch_size=16, sequence_length=128):
    return torch.zeros(batch_size, sequence_length, 256, device="cuda")


def run_train_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def record_findings(job, **options):
    """Record `job`, which may run out of memory, and return the findings."""
    with suppress(torch.OutOfMemoryError), gm.record(**options) as recording:
        job()
    summary = recording.summary()
    assert summary["caveats"] == []
    print(recording)
    return summary["findings"]


def get_alarm_causes(findings):
    return [finding["cause"] for finding in findings if finding["severity"] != "info"]


def get_finding(findings, cause):
    (match,) = [finding for finding in findings if finding["cause"] == cause]
    return match


def parse_number_after(prefix, text):
    """Return the size in bytes, or the plain count, that follows the regular expression `prefix`."""
    digits, unit = re.search(rf"{prefix}\s+([\d,.]*\d)(?: ([KMG]iB))?", text).groups()
    return float(digits.replace(",", "")) * _UNIT_BYTES.get(unit, 1)
