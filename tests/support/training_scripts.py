"""Scripts as users write them, for models of many families and in several styles of loop."""

_IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"

_CLASSIFIER_LOOP = """\
criterion = nn.CrossEntropyLoss()
optimizer = {optimizer}
loader = [(torch.empty({shape}), torch.zeros({batch_size}, dtype=torch.long))] * 3
correct = 0
for images, labels in loader:
    images, labels = images.cuda(), labels.cuda()
    optimizer.zero_grad()
    outputs = model(images)
    loss = criterion(outputs, labels)
    loss.backward()
    optimizer.step()
    correct += (outputs.argmax(1) == labels).sum().item()
"""
_TRANSFORMERS_LOOP = """\
model.train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
for step in range(3):
    batch = {{{inputs}}}
    outputs = model(**batch)
    outputs.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {{step}}: {{outputs.loss.item():.3f}}")
"""
_FUNCTION_LOOP = """\
optimizer = torch.optim.Adam(model.parameters())
def train_step(model, inputs):
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
losses = [train_step(model, {inputs}) for _ in range(3)]
"""
_TRAINER = """\
from transformers import Trainer, TrainingArguments
tokens = torch.ones({length}, dtype=torch.long)
dataset = [dict(input_ids=tokens, labels=tokens)] * {row_count}
arguments = TrainingArguments("/tmp", per_device_train_batch_size={batch_size}, max_steps=3, bf16={is_mixed},
                              report_to=[], save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False)
trainer = Trainer(model, arguments, train_dataset=dataset)
trainer.train()
"""
LORA = """\
from peft import LoraConfig, get_peft_model
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
"""
_UNET = """\
def create_stage(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU(),
                         nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU())
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = create_stage(3, 64), create_stage(64, 128), create_stage(192, 64)
        self.head = nn.Conv2d(64, 3, 1)
    def forward(self, image):
        skip = self.down(image)
        hidden = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([hidden, skip], 1)))
model = UNet().cuda()
"""
_LIGHTNING = """\
import lightning, torchvision
from torch.utils.data import DataLoader, TensorDataset
class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.vit_b_32()
    def training_step(self, batch, batch_index):
        images, labels = batch
        loss = F.cross_entropy(self.network(images), labels)
        self.log("loss", loss)
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
dataset = TensorDataset(torch.empty(1, 3, 224, 224).expand(384, -1, -1, -1), torch.zeros(384, dtype=torch.long))
loader = DataLoader(dataset, batch_size=128)
model = Classifier()
trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False,
                            enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, loader)
"""
_DISTILLATION = """\
import torchvision
with torch.device("cuda"):
    teacher, student = torchvision.models.resnet50().eval(), torchvision.models.resnet18()
optimizer = torch.optim.SGD(student.parameters(), lr=0.1, momentum=0.9)
for index in range(4):
    images = torch.randn(96, 3, 224, 224, device="cuda")
    with torch.no_grad():
        targets = teacher(images).softmax(1)
    loss = F.kl_div(student(images).log_softmax(1), targets, reduction="batchmean")
    loss.backward()
    if (index + 1) % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
_GAN = """\
def create_block(before, after):
    return nn.Sequential(nn.ConvTranspose2d(before, after, 4, 2, 1), nn.InstanceNorm2d(after), nn.ReLU())
generator = nn.Sequential(create_block(256, 256), create_block(256, 128), create_block(128, 64),
                          nn.Conv2d(64, 3, 1)).cuda()
critic = nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(), nn.Conv2d(64, 128, 4, 2, 1), nn.LeakyReLU(),
                       nn.Conv2d(128, 1, 4)).cuda()
generator_optimizer, critic_optimizer = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
real = torch.randn(128, 3, 128, 128, device="cuda")
for _ in range(3):
    noise = torch.randn(128, 256, 16, 16, device="cuda")
    fake = generator(noise)
    critic_optimizer.zero_grad()
    (critic(fake.detach()).mean() - critic(real).mean()).backward()
    critic_optimizer.step()
    generator_optimizer.zero_grad()
    (-critic(fake).mean()).backward()
    generator_optimizer.step()
"""
# The stand-in's comparisons are always false, so generation would never stop by itself.
_GENERATION = """\
from contextlib import suppress
def stop_at_third_token(input_ids, scores):
    if input_ids.shape[1] == tokens.shape[1] + 2:
        raise StopIteration
    return scores
with suppress(StopIteration):
    output = model.generate(tokens, max_new_tokens=3, do_sample=False, logits_processor=[stop_at_third_token])
"""
_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
_GROUPED = _LLAMA | {"num_key_value_heads": 4}


def create_vision_script(name, batch_size, optimizer="torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"):
    model = f'import torchvision\nwith torch.device("cuda"):\n    model = torchvision.models.{name}()\n'
    return (
        _IMPORTS
        + model
        + _CLASSIFIER_LOOP.format(optimizer=optimizer, shape=f"{batch_size}, 3, 224, 224", batch_size=batch_size)
    )


def format_model(family, task="CausalLM", dtype="float32", **settings):
    return (
        f"{_IMPORTS}import transformers\nconfig = transformers.{family}Config(**{settings})\n"
        f'with torch.device("cuda"):\n'
        f"    model = transformers.AutoModelFor{task}.from_config(config, dtype=torch.{dtype})\n"
    )


def _format_tokens(*shape):
    return f'torch.ones({shape}, dtype=torch.long, device="cuda")'


def create_language_script(model, batch_size, length, labels_shape=None):
    labels = _format_tokens(*(labels_shape or (batch_size, length)))
    inputs = f'"input_ids": {_format_tokens(batch_size, length)}, "labels": {labels}'
    return model + _TRANSFORMERS_LOOP.format(inputs=inputs)


def create_trainer_script(model, batch_size, length, *, is_mixed=False):
    return model + _TRAINER.format(batch_size=batch_size, length=length, is_mixed=is_mixed, row_count=4 * batch_size)


def _create_function_script(model, loss, inputs):
    return _IMPORTS + model + _FUNCTION_LOOP.format(loss=loss, inputs=inputs)


_WHISPER_INPUTS = f'"input_features": torch.randn(8, 80, 3000, device="cuda"), "labels": {_format_tokens(8, 64)}'
_INFERENCE = "model.eval()\ntokens = {tokens}\n"

SCRIPTS = {
    "resnet50": create_vision_script("resnet50", 64),
    "mobilenet": create_vision_script("mobilenet_v3_large", 128),
    "efficientnet": create_vision_script("efficientnet_b0", 64, "torch.optim.RMSprop(model.parameters())"),
    "convnext": create_vision_script("convnext_tiny", 48, "torch.optim.AdamW(model.parameters())"),
    "densenet": create_vision_script("densenet121", 32),
    "vgg": create_vision_script("vgg16", 64),
    "vit": create_vision_script("vit_b_16", 48, "torch.optim.AdamW(model.parameters())"),
    "swin": create_vision_script("swin_t", 48, "torch.optim.AdamW(model.parameters())"),
    "gpt2": create_language_script(format_model("GPT2"), 8, 512),
    "llama": create_language_script(format_model("Llama", **_LLAMA), 8, 1024),
    "gemma": create_language_script(
        format_model("Gemma2", dtype="bfloat16", head_dim=64, vocab_size=64000, **_GROUPED), 8, 1024
    ),
    "mixtral": create_language_script(
        format_model("Mixtral", dtype="bfloat16", **_GROUPED | {"num_hidden_layers": 3}), 16, 1024
    ),
    "bert": create_language_script(format_model("Bert", "SequenceClassification"), 32, 256, (32,)),
    "t5": create_language_script(format_model("T5", "Seq2SeqLM", decoder_start_token_id=0), 16, 512, (16, 128)),
    "whisper": format_model("Whisper", "SpeechSeq2Seq") + _TRANSFORMERS_LOOP.format(inputs=_WHISPER_INPUTS),
    "qwen2 lora trainer": create_trainer_script(
        format_model("Qwen2", dtype="bfloat16", tie_word_embeddings=True, **_GROUPED) + LORA, 4, 1024, is_mixed=True
    ),
    "phi3 trainer": create_trainer_script(format_model("Phi3", **_GROUPED), 8, 512),
    "lightning vit": _IMPORTS + _LIGHTNING,
    "unet": _create_function_script(
        _UNET, "F.mse_loss(model(inputs), inputs)", 'torch.randn(16, 3, 256, 256, device="cuda")'
    ),
    "lstm": _create_function_script(
        "model = nn.LSTM(512, 1024, 3, batch_first=True).cuda()\n",
        "model(inputs)[0].square().mean()",
        'torch.randn(128, 256, 512, device="cuda")',
    ),
    "encoder": _create_function_script(
        "model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6).cuda()\n",
        "model(inputs).mean()",
        'torch.randn(32, 512, 512, device="cuda")',
    ),
    "distillation": _IMPORTS + _DISTILLATION,
    "gan": _IMPORTS + _GAN,
    "prefill": format_model("Mistral", dtype="bfloat16", sliding_window=None, **_GROUPED)
    + _INFERENCE.format(tokens=_format_tokens(1, 32768))
    + "with torch.no_grad():\n    next_token = model(tokens).logits[:, -1].argmax(-1)\n",
    "inference with gradients": create_vision_script("resnet101", 1).partition("criterion")[0]
    + 'model.eval()\nimages = torch.randn(48, 3, 224, 224, device="cuda")\nscores = model(images)\n',
    "generate": format_model("Qwen3", dtype="bfloat16", head_dim=64, vocab_size=32000, **_GROUPED)
    + _INFERENCE.format(tokens=_format_tokens(8, 8192))
    + _GENERATION,
}
