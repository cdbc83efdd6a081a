"""The redaction rules, on single strings."""

import ast
import getpass
import socket
import string
import time
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_magic.redaction.scanner import TextKind
from gpumem_magic.redaction.text import redact, redact_source, redact_text
from tests.support.generated_secrets import CODE_TEMPLATES, TEXT_TEMPLATES, find_leaks, plant_all_secrets, plant_secrets


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 30), marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize("template", CODE_TEMPLATES + TEXT_TEMPLATES)
def test_planted_secret_is_masked(template, seeds):
    for seed in seeds:
        text, secrets = plant_secrets(template, Random(seed))
        assert find_leaks(secrets, text) == secrets
        for kind in (TextKind.SOURCE, TextKind.PROSE):
            redacted = redact(text, kind)
            assert find_leaks(secrets, redacted) == [], redacted
            assert redact(redacted, kind) == redacted
            assert redacted.count("\n") == text.count("\n")


def test_redacted_code_is_still_valid_python():
    redacted = redact_source(plant_all_secrets(seed=0).text)
    ast.parse(redacted.replace("passcode = ***", ""))  # the one unquoted value


affixes = st.text(string.ascii_letters + "_", max_size=4)


@given(
    prefix=affixes,
    keyword=st.sampled_from(["token", "secret", "key", "pass", "pw", "credential"]),
    suffix=affixes,
    to_case=st.sampled_from([str.lower, str.upper, str.title]),
    template=st.sampled_from(
        [
            "{} = {}",
            "f(1, {}={})",
            "{} = (\n    {}\n)",
            "x = {{'{}': {}}}",
            "x['{}'] = {}",
            "x = os.getenv('{}', {})",
            "f(\n    {}={},\n)",
        ]
    ),
    value=st.text(string.ascii_letters + string.digits + string.punctuation + " é", max_size=20).map("v{}9".format),
)
def test_string_under_a_sensitive_name_is_masked(prefix, keyword, suffix, to_case, template, value):
    name, literal = f"{prefix}{to_case(keyword)}{suffix}", repr(value)
    assert redact_source(template.format(name, literal)) == template.format(name, f"{literal[0]}***{literal[0]}")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('login("hf' + '_q7Zr4Kx9Wm2Lp8Vt5Nc3Hd6B")', 'login("hf_***")'),
        ('key = os.getenv("SERVICE_KEY", "abc")', 'key = os.getenv("SERVICE_KEY", "***")'),
        ('f(key="abc", mode="r")', 'f(key="***", mode="r")'),
        ('secret = (\n  "abc"\n)\nname = "abc"', 'secret = (\n  "***"\n)\nname = "abc"'),
        ('key = "input_ids"\nx = batch["input_ids"]', 'key = "***"\nx = batch["input_ids"]'),
        ('pw = "Placeholder#1"\nf("Placeholder#1")', 'pw = "***"\nf("***")'),
        ('get("https://me:abc@example.org/x")', 'get("https://me:***@example.org/x")'),
        ('get("https://example.org/?token=abc&page=2")', 'get("https://example.org/?token=***&page=2")'),
        ('open("/nfs/home/carol/x")', 'open("/nfs/home/***/x")'),
        ('open("/mnt/c/Users/Carol Smith/x")', 'open("~/x")'),
        ('host = "10.1.2.3"  # cuda 12.1.3.1', 'host = "***"  # cuda 12.1.3.1'),
    ],
)
def test_only_the_value_is_masked(source, expected):
    assert redact_source(source) == expected


ORDINARY_LINES = r"""
rows = sorted(rows, key=len)
rows.sort(key=lambda row: row["loss"])
rows.sort(key=itemgetter("loss"))
out = model.generate(**batch, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
!python train.py --max_new_tokens 20 --tokenizer bert-base-uncased --key_dim=64
model = GPT2ForSequenceClassification.from_pretrained("openai-community/gpt2")
model = Wav2Vec2ConformerForCTC.from_pretrained("Qwen/Qwen2-VL-7B-Instruct-GPTQ-Int4")
load("org/model", revision="0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e")
tokens = tokenizer("some text", return_tensors="pt")
tokenizer_name = "bert-base-uncased"
tokenizer.pad_token = "[PAD]"
passage = "The quick brown fox"
download(name, token=token)
# download(name, token=token)
login(token=os.environ["HF_TOKEN"])
login(token=userdata.get("HF_TOKEN"))
password = getpass("Password: ")
token = input("token: ").strip(); print("password:", password, "again")
connect(user=user, password=password)
def connect(password: str, token: str | None = None, mode="r"): ...
headers = {"Authorization": f"Bearer {token}"}
key = f"{prefix}.weight"
next_token = sample(logits.to("cuda"), method="greedy")
!git clone https://me:$token@example.org/x && tool --token "$HF_TOKEN" --password {password}
url = f"postgresql://{user}:{password}@{host}/db?token={token}"
KeyError: 'input_ids'
forward pass: done
key_states = rearrange(key_states, "b n (h d) -> b h n d", h=8)
if key == "loss" or key in ("a", "b"): pass
for key, value in batch.items(): log(key, mode="a")
frame = DataFrame(rows, columns=["token", "probability"])
scores = q@k.mT + x@self.weight + h@layer.fc + a@b.to(device)
x = y[::2] + y[1::2] + y[2000::2]
layer = state["features.0.1.2.3.weight"]
!pip install nvidia-cublas-cu12==12.1.3.1 opencv-python>=4.10.0.84 torch==2.16.0+cu130
Successfully installed nvidia-cudnn-cu12-9.1.0.70 ninja-1.11.1.1
Requirement already satisfied: ninja in /usr/lib/python3/dist-packages (1.11.1.1)
nvidia-curand-cu12        10.3.2.106
__version__ = "1.2.3.4"
Linux 5.15.167.4-microsoft-standard-WSL2, driver 535.104.05
init_process_group("nccl", init_method="tcp://127.0.0.1:29500"); serve("0.0.0.0")
!git clone git@github.com:org/repo.git
data = CIFAR10(root="./data"); get("/api/users/all/"); get("https://example.org/home/index")
See https://example.org/docs/hooks/overview for the key idea: one pass over the tokens.
""".strip().splitlines()


@pytest.mark.parametrize("line", ORDINARY_LINES)
def test_ordinary_code_is_unchanged(line):
    assert redact_source(line) == line


def test_local_names_are_masked_except_in_identifiers(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "max")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu07.lab.example")
    assert redact_source('max(load("/scratch/max/x"))  # on gpu07') == 'max(load("/scratch/***/x"))  # on ***'
    assert redact_source("data: /mnt/Max/run1") == "data: /mnt/***/run1"
    assert redact_text("ask max") == "ask ***"


FRAGMENTS = [
    *"\"'\\\n\r\x0c ,=:(){}[]@#;/",
    '"""',
    "password",
    "key",
    "login",
    "://",
    "İ",
    "\ud800",
    "a",
    "1.",
    "\x1b[0m",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join), st.sampled_from(TextKind))
def test_any_text_keeps_its_line_count(text, kind):
    assert redact(text, kind).count("\n") == text.count("\n")


def measure_seconds(unit, length):
    text = f"password = {unit * (length // len(unit))}"
    start = time.process_time()
    redact_source(text)
    return time.process_time() - start


@pytest.mark.parametrize(
    "unit",
    [
        *[
            "key=(",
            "key=[\n",
            'key="""',
            'key=\\"',
            "key",
            "token=",
            "login(",
            "pw: |\n ",
            'get("key",',
            "pw=a;",
            "key, ",
        ],
        *["a@", "a@b.", "1.", "2001:", "/", "/home/", "://", "://a:", "eyJ", "sk-", "hf_", "aB3", "-----BEGIN A-----"],
        *[" ", '"', "\\", "curl ", "pw='{"],
    ],
)
def test_time_is_linear_in_the_input(unit):
    max_seconds = 24 * min(measure_seconds(unit, 4_000) for _ in range(2)) + 0.05  # quadratic time would give 64 times
    assert any(measure_seconds(unit, 32_000) < max_seconds for _ in range(2))  # one retry, for timing noise
