"""Models of the sizes that people train, built on the GPU with random weights."""

import torch
from torch.nn import functional

from tests.support.workloads import Workload, compute_token_loss, make_image_loader, make_token_loader


def build_resnet50():
    import torchvision

    with torch.device("cuda"):
        model = torchvision.models.resnet50()
    return Workload(model, make_image_loader((64, 3, 224, 224), "cuda"), functional.cross_entropy)


def build_vit_base():
    import torchvision

    with torch.device("cuda"):
        model = torchvision.models.vit_b_16()
    return Workload(model, make_image_loader((32, 3, 224, 224), "cuda"), functional.cross_entropy)


def build_bert_base():
    import transformers

    return _build_language_model(transformers.AutoModelForMaskedLM, transformers.BertConfig(), (16, 512))


def build_gpt2_medium():
    import transformers

    config = transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False)
    return _build_language_model(transformers.AutoModelForCausalLM, config, (4, 1024))


def build_llama_1b():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return _build_language_model(transformers.AutoModelForCausalLM, config, (2, 1024), dtype=torch.bfloat16)


def _build_language_model(auto_class, config, input_shape, **options):
    with torch.device("cuda"):
        model = auto_class.from_config(config, **options)
    return Workload(
        model, make_token_loader(input_shape, "cuda"), lambda output, labels: compute_token_loss(output.logits, labels)
    )


BUILDERS = {
    "resnet50": build_resnet50,
    "vit_base": build_vit_base,
    "bert_base": build_bert_base,
    "gpt2_medium": build_gpt2_medium,
    "llama_1b": build_llama_1b,
}
MODULES_TO_PRELOAD = [
    "torchvision",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
]
