"""Typical training code of several libraries. Each program takes a device, and returns its losses."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

STEP_COUNT = 6


def build_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 128, "n_head": 2, "vocab_size": 2000}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1, pad_token_id=1))


def train_with_trainer(model, device, **options):
    from transformers import Trainer, TrainingArguments

    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (48, 64))]
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            per_device_train_batch_size=4,
            max_steps=STEP_COUNT,
            use_cpu=device == "cpu",
            logging_steps=1,
            disable_tqdm=True,
            report_to=[],
            **options,
        )
        trainer = Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:16])
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train_gpt2(device):
    model = build_gpt2()
    options = {"gradient_accumulation_steps": 2, "activation_checkpointing": True, "fp16": device == "cuda"}
    return train_with_trainer(model, device, eval_strategy="steps", eval_steps=3, save_steps=3, **options)


def train_lora(device):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(build_gpt2(), LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return train_with_trainer(model, device, save_strategy="no")


def generate_tokens(device):
    model = build_gpt2().to(device).eval()
    prompts = torch.randint(2, 2000, (16, 64), device=device)
    scores = []

    def stop_after_steps(_tokens, logits):
        """`generate` computes its stop condition on the GPU, and the stand-in driver runs no kernels."""
        scores.append(logits.max().item())
        if len(scores) == STEP_COUNT:
            raise StopIteration
        return logits

    with suppress(StopIteration):
        model.generate(prompts, max_new_tokens=100, logits_processor=[stop_after_steps])
    return scores


def build_classifier():
    return nn.Sequential(
        nn.Linear(256, 1024), nn.ReLU(inplace=True), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10)
    )


def create_loader(count=STEP_COUNT, **options):
    dataset = TensorDataset(torch.randn(count * 256, 256), torch.randint(10, (count * 256,)))
    return DataLoader(dataset, 256, **options)


def train_lightning(device):
    import lightning

    losses = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = build_classifier()[:4], nn.Linear(1024, 10)

        def training_step(self, batch):
            loss = functional.cross_entropy(self.head(self.encoder(batch[0])), batch[1])
            self.log("loss", loss, on_epoch=True)
            losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.log("validation_loss", functional.cross_entropy(self.head(self.encoder(batch[0])), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Task()
    with tempfile.TemporaryDirectory() as output_directory:
        options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = lightning.Trainer(
            accelerator=device, devices=1, max_epochs=2, default_root_dir=output_directory, **options
        )
        trainer.fit(model, create_loader(STEP_COUNT // 2), create_loader(2))
    return losses


def run_training_loop(model, optimizer, data, device, forward=None):
    losses = []
    for inputs, labels in data:
        loss = functional.cross_entropy((forward or model)(inputs.to(device, non_blocking=True)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_torchvision(device):
    import torchvision
    from torchvision.transforms import v2

    transform = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])
    images = torchvision.datasets.FakeData(4 * STEP_COUNT, (3, 64, 64), transform=transform)
    model = torchvision.models.mobilenet_v3_small(num_classes=10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, foreach=True)
    return run_training_loop(
        model, optimizer, DataLoader(images, 4, num_workers=2, pin_memory=device == "cuda"), device
    )


def train_with_amp(device):
    model, scaler, losses = build_classifier().to(device), torch.amp.GradScaler(device), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for index, (inputs, labels) in enumerate(create_loader(3 * STEP_COUNT), 1):
        with torch.autocast(device):
            loss = functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        scaler.scale(loss / 3).backward()
        losses.append(loss.item())
        if index % 3 == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return losses


def train_checkpointed(device):
    model = build_classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    return run_training_loop(
        model, optimizer, create_loader(), device, lambda x: checkpoint_sequential(model, 2, x, use_reentrant=False)
    )


def train_gan(device):
    generator, model, losses = nn.Sequential(nn.Linear(64, 2048), nn.Linear(2048, 256)), build_classifier(), []
    generator_optimizer, model_optimizer = (
        torch.optim.Adam(module.to(device).parameters()) for module in (generator, model)
    )
    for real, _ in create_loader():
        fake = generator(torch.randn(256, 64, device=device))
        model_optimizer.zero_grad()
        functional.softplus(-model(real.to(device))).mean().backward()
        functional.softplus(model(fake.detach())).mean().backward()
        model_optimizer.step()
        generator_optimizer.zero_grad()
        loss = functional.softplus(-model(fake)).mean()
        loss.backward()
        generator_optimizer.step()
        losses.append(loss.item())
    return losses


def train_in_thread(device):
    model = build_classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run_training_loop, model, optimizer, create_loader(), device).result()


def train_beside_thread(device):
    """Another thread is inside the forward pass of its own model throughout, as in a server or an RL actor."""
    started_event, stop_event = threading.Event(), threading.Event()
    model, actor = build_classifier().to(device), nn.Sequential(nn.Linear(8, 8), nn.Identity()).to(device)
    actor[1].register_forward_hook(lambda *_: (started_event.set(), stop_event.wait(), None)[-1])
    optimizer = torch.optim.Adam(model.parameters())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.no_grad()(actor), torch.ones(8, device=device))
        started_event.wait()
        try:
            return run_training_loop(model, optimizer, create_loader(), device)
        finally:
            stop_event.set()


def compute_sample_gradients(device):
    torch.autograd.set_multithreading_enabled(False)  # otherwise two threads race to free the graph
    model, losses = build_classifier().to(device), []
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    compute_loss = torch.func.grad_and_value(lambda weights, row: torch.func.functional_call(model, weights, row).sum())
    for inputs, _ in create_loader():
        _gradients, loss = torch.vmap(compute_loss, (None, 0))(weights, inputs[:8].to(device))
        losses.append(loss.sum().item())
    return losses


def train_scripted(device):
    from torch.jit._script import script  # PyTorch 2.16 has no public name for it

    model = script(build_classifier().to(device))
    return run_training_loop(model, torch.optim.Adam(model.parameters()), create_loader(), device)


def train_compiled(device):
    model = torch.compile(build_classifier().to(device))
    return run_training_loop(model, torch.optim.Adam(model.parameters()), create_loader(), device)
