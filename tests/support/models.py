"""Models of many families, at sizes that train a step on a CPU in seconds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from tests.support import workloads
from tests.support.workloads import Workload


def _make_vision_builder(name, batch_size):
    def build(device):
        import torchvision

        model = torchvision.models.get_model(name).to(device)
        return Workload(model, workloads.make_image_loader((batch_size, 3, 224, 224), device), functional.cross_entropy)

    return build


def _make_language_builder(model_class, shape, **settings):
    def build(device):
        model = _build_transformers_model(model_class, device, vocab_size=8000, **settings)
        return Workload(
            model,
            workloads.make_token_loader(shape, device),
            lambda output, labels: workloads.compute_token_loss(output.logits, labels),
        )

    return build


def build_speech_model(device):
    convolutions = [nn.Conv1d(80 if index == 0 else 512, 512, 5, padding=2) for index in range(5)]
    layers = [part for convolution in convolutions for part in (convolution, nn.BatchNorm1d(512), nn.Tanh())]
    model = nn.Sequential(*layers).to(device)
    return Workload(model, workloads.make_image_loader((16, 80, 800), device), lambda output, _: output.abs().mean())


def build_generator(device):
    widths = [(512, 256), (256, 128), (128, 64), (64, 3)]
    layers = [part for pair in widths for part in (nn.ConvTranspose2d(*pair, 4, 2, 1), nn.ReLU())]
    model = nn.Sequential(*layers).to(device)
    return Workload(
        model, workloads.make_image_loader((64, 512, 8, 8), device), lambda output, _: output.square().mean()
    )


def _build_transformers_model(model_class, device, **settings):
    import transformers

    cls = getattr(transformers, model_class)
    with torch.device(device):
        return cls(cls.config_class(**settings))


class Seq2Seq(nn.Module):
    def __init__(self, inner, target_length):
        super().__init__()
        self.inner, self.target_length = inner, target_length

    def forward(self, source):
        target = torch.ones(len(source), self.target_length, dtype=torch.long, device=source.device)
        return self.inner(source, decoder_input_ids=target, use_cache=False).logits


def compute_mean_square(output, _labels):
    return output.square().mean()


def build_t5(device):
    model = _build_transformers_model(
        "T5ForConditionalGeneration", device, vocab_size=4000, d_model=256, d_ff=1024, num_layers=3
    )
    return Workload(Seq2Seq(model, 256), workloads.make_token_loader((4, 256), device), workloads.compute_token_loss)


def build_whisper(device):
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    model = _build_transformers_model(
        "WhisperForConditionalGeneration", device, vocab_size=4000, encoder_layers=2, decoder_layers=2, **ids
    )
    return Workload(Seq2Seq(model, 64), workloads.make_image_loader((2, 80, 3000), device), compute_mean_square)


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128)):
        super().__init__()

        def build_stage(in_channels, out_channels):
            return nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.GroupNorm(8, out_channels), nn.SiLU()
            )

        self.down = nn.ModuleList(map(build_stage, (3, *widths), widths))
        self.up = nn.ModuleList(build_stage(3 * width, width) for width in widths[-2::-1])

    def forward(self, image):
        skip_connections = [self.down[0](image)]
        for stage in self.down[1:]:
            skip_connections.append(stage(functional.max_pool2d(skip_connections[-1], 2)))
        image = skip_connections.pop()
        for stage in self.up:
            image = stage(
                torch.cat([functional.interpolate(image, scale_factor=2, mode="bilinear"), skip_connections.pop()], 1)
            )
        return image


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4000, 256)
        self.encoder = nn.GRU(256, 256, num_layers=2, bidirectional=True, batch_first=True, dropout=0.1)
        self.decoder = nn.GRU(256, 512, batch_first=True)
        self.attend = nn.MultiheadAttention(512, 4, batch_first=True)
        self.head = nn.Linear(512, 1000)

    def forward(self, tokens):
        memory, query = self.encoder(self.embed(tokens))[0], self.decoder(self.embed(tokens))[0]
        return self.head(self.attend(query, memory, memory)[0])


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 64) for rows in (200_000, 50_000, 1000))
        self.history = nn.EmbeddingBag(100_000, 64)
        self.top = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 1))

    def forward(self, ids):
        return self.top(torch.cat([self.history(ids), *(table(ids[:, 0]) for table in self.tables)], 1))


class Experts(nn.Module):
    """Each expert picks a fixed number of tokens, since the stand-in cannot compute a data-dependent shape."""

    def __init__(self, width=256, count=8):
        super().__init__()
        self.norm, self.router = nn.RMSNorm(width), nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(count)
        )

    def forward(self, tokens):
        normed = self.norm(tokens)
        weights, rows = self.router(normed).softmax(-1).T.topk(len(tokens) // 4)
        for expert, weight, row in zip(self.experts, weights, rows, strict=True):
            tokens = tokens.index_add(0, row, expert(normed[row]) * weight[:, None])
        return tokens


def _make_builder(make_model, make_batch, shape, loss=compute_mean_square):
    return lambda device: Workload(make_model().to(device), make_batch(shape, device), loss)


def _with_checkpointing(build):
    def build_checkpointed(device):
        workload = build(device)
        workload.model.gradient_checkpointing_enable()
        return workload

    return build_checkpointed


@dataclass(frozen=True)
class Setup:
    """A model and its training options. Without an optimizer it runs inference."""

    build_workload: Callable[[str], Workload]
    optimizer: Callable | None = torch.optim.AdamW
    autocast: bool = False
    clips_gradients: bool = False

    def run(self, device, steps=2):
        workload = self.build_workload(device)
        if self.optimizer is None:
            workload.model.eval()
            for _ in range(steps):
                with torch.no_grad():
                    workload.model(workload.batch()[0])
            return
        optimizer = self.optimizer(workload.model.parameters())
        if self.clips_gradients:
            optimizer.register_step_pre_hook(lambda *_: _clip_gradients(workload.model))
        workloads.train(workload, optimizer, steps, autocast=self.autocast)


def _clip_gradients(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


MODELS: dict[str, Callable[[str], Workload]] = {
    "mlp": workloads.build_mlp,
    "lstm": workloads.build_lstm,
    "transformer": workloads.build_transformer,
    "gpt2": workloads.build_gpt2,
    "bert": _make_language_builder("BertForMaskedLM", (8, 256), num_hidden_layers=4),
    "llama": _make_language_builder(
        "LlamaForCausalLM",
        (4, 512),
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
    ),
    "resnet18": workloads.build_resnet,
    "vgg11": _make_vision_builder("vgg11", 16),
    "mobilenet_v2": _make_vision_builder("mobilenet_v2", 16),
    "densenet121": _make_vision_builder("densenet121", 8),
    "convnext_tiny": _make_vision_builder("convnext_tiny", 8),
    "vit_b_32": _make_vision_builder("vit_b_32", 16),
    "speech": build_speech_model,
    "generator": build_generator,
}

_SGD_WITH_MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4)
_GROUPED_QUERIES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8}

# These have no measurements from a real GPU.
SETUPS = {
    "t5": Setup(build_t5),
    "whisper": Setup(build_whisper),
    "qwen2, grouped queries": Setup(
        _make_language_builder("Qwen2ForCausalLM", (2, 768), num_key_value_heads=2, **_GROUPED_QUERIES)
    ),
    "swin_t": Setup(_make_vision_builder("swin_t", 4)),
    "efficientnet_b0, RMSprop": Setup(_make_vision_builder("efficientnet_b0", 8), torch.optim.RMSprop),
    "resnet50, SGD": Setup(_make_vision_builder("resnet50", 4), _SGD_WITH_MOMENTUM),
    "u-net": Setup(_make_builder(UNet, workloads.make_image_loader, (8, 3, 128, 128))),
    "gru translator, clipped": Setup(
        _make_builder(Translator, workloads.make_token_loader, (48, 60), workloads.compute_token_loss),
        clips_gradients=True,
    ),
    "recommender, Adagrad": Setup(
        _make_builder(Recommender, workloads.make_token_loader, (4096, 20)), torch.optim.Adagrad
    ),
    "experts": Setup(
        _make_builder(lambda: nn.Sequential(Experts(), Experts()), workloads.make_image_loader, (8192, 256))
    ),
    "gpt2, checkpointed": Setup(_with_checkpointing(partial(workloads.build_gpt2, batch_size=2)), _SGD_WITH_MOMENTUM),
    "bert, autocast": Setup(MODELS["bert"], autocast=True),
    "resnet18, autocast": Setup(partial(workloads.build_resnet, batch_size=16), _SGD_WITH_MOMENTUM, autocast=True),
    "u-net, autocast": Setup(_make_builder(UNet, workloads.make_image_loader, (8, 3, 128, 128)), autocast=True),
    "transformer, inference": Setup(partial(workloads.build_transformer, batch_size=32), None),
    "resnet18, inference": Setup(partial(workloads.build_resnet, batch_size=16), None),
    "llama, inference": Setup(MODELS["llama"], None),
}
