"""A small script that runs out of memory under a 2 GiB limit, and variations of its projection."""

from dataclasses import replace

MODEL = """\
import torch
from torch import nn
blocks = (nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)) for _ in range(12))
model = nn.Sequential(*blocks).cuda()
"""
TRAINING = f"""{MODEL}optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    inputs = torch.ones(32_768, 1024, device="cuda")
    loss = model(inputs).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
MARKUP_CODE = 'text = """\n```\n</pre><b id="markup">bold</b>"""'


def replace_projection(trace, **fields):
    return replace(trace, projection=replace(trace.projection, **fields))


def replace_plan_code(trace, code):
    """Return `trace` with two plans, each with `code`."""
    plan_set = trace.projection.plan_set
    return replace_projection(trace, plan_set=replace(plan_set, plans=[replace(plan_set.plans[0], code=code)] * 2))
