"""Generated secrets, and the code and text that they are planted in. No value here is a real credential."""

import base64
import json
import string
import uuid
from random import Random
from typing import NamedTuple

BASE62 = string.ascii_letters + string.digits
HEX = "0123456789abcdef"


class Planted(NamedTuple):
    text: str
    secrets: list[str]


def generate_string(rng, length, alphabet=BASE62):
    return "".join(rng.choices(alphabet, k=length))


def generate_word(rng):
    """A pronounceable lowercase word, which no entropy test can tell from ordinary text."""
    return "".join(rng.choice("bdfgjlmrvz") + rng.choice("aeiou") for _ in range(5))


def generate_password(rng):
    return generate_word(rng).capitalize() + rng.choice("!#*_-") + generate_string(rng, 3, string.digits)


def generate_jwt(rng):
    parts = [json.dumps({"alg": "HS256"}).encode(), json.dumps({"sub": generate_word(rng)}).encode(), rng.randbytes(32)]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


GENERATORS = {
    "word": generate_word,
    "word2": generate_word,
    "password": generate_password,
    "jwt": generate_jwt,
    "key": lambda rng: generate_string(rng, 36),
    "key35": lambda rng: generate_string(rng, 35),
    "letters": lambda rng: generate_string(rng, 34, string.ascii_letters),
    "upper": lambda rng: generate_string(rng, 16, string.ascii_uppercase + "234567"),
    "hex": lambda rng: generate_string(rng, 40, HEX),
    "hex32": lambda rng: generate_string(rng, 32, HEX),
    "uuid": lambda rng: str(uuid.UUID(bytes=rng.randbytes(16))),
    "pem": lambda rng: base64.b64encode(rng.randbytes(48)).decode(),
    "pem2": lambda rng: base64.b64encode(rng.randbytes(rng.randint(6, 47))).decode(),
    "pin": lambda rng: str(rng.randrange(10**7, 10**8)),
    "ipv4": lambda rng: ".".join(str(rng.randint(low, 223)) for low in (128, 10, 10, 10)),
    "private_ipv4": lambda rng: "10." + ".".join(str(rng.randint(10, 254)) for _ in range(3)),
    "ipv6": lambda rng: "2001:db8:" + ":".join(generate_string(rng, 4, HEX) for _ in range(2)) + "::1f",
}

# Valid Python, given the names that PRELUDE defines. Each «field» is replaced by a generated value.
CODE_TEMPLATES = [
    'token = "«word»"',
    "my_key = '«word»'",
    'db_pass = "«password»"',
    'PW = "«word» «word2»"',
    'mypw = r"«word»"',
    'userCredential = b"«word»"',
    'client_secret: str = "«word»"',
    'api_key: str | None = "«word»"',
    'keys = ["«word»", "«word2»"]',
    'user, passwd = "me", "«word»"',
    'pwd, user = "«word»", "me"',
    "passcode = «pin»",
    'service.auth_token = "«word»"',
    'settings["wandb_key"] = "«word»"',
    'settings = {"user": "me", "pass": "«word»", "lr": 0.1}',
    'settings = {\n    "secret":\n        "«word»",\n}',
    'credentials = {\n    "first": "«word»",\n    "second": "«word2»",\n}',
    'secret = (\n    "«word»"  # first half\n    "«word2»"\n)',
    'settings["a"] = service.secret = value = "«word»"',
    'secret = \\\n    "«word»"',
    'secret = """\n«word»\n«word2»\n"""',
    'secret = "«word»" + "«word2»"',
    'secret = "it\\"s «word»"',
    'secret = service.secret or "«word»"',
    'password = f"«word»{len(settings)}"',
    'service.connect(\n    host="db",\n    password=\n        "«word»",\n)',
    'service.connect(key="«word»")',
    'service.connect(auth=("me", "«word»"))',
    'value = os.getenv("SERVICE_TOKEN", "«word»")',
    'value = os.environ.get(\n    "SERVICE_KEY",\n    "«word»",\n)',
    'value = os.getenv("SERVICE_PW", default="«word»")',
    'token = os.getenv("SERVICE", "«word»")',
    'settings.setdefault("fs.s3a.secret.key", "«word»")',
    'service.add_argument("--api-key", type=str, help="the key (if any)", default="«word»")',
    'service.run(["tool", "--token", "«word»"])',
    'value = os.getenv("SERVICE_TOKEN") or "«word»"',
    'service.secrets["db"]["first"] = "«word»"',
    'service.credentials.first = "«word»"',
    'settings = {"password for db": "«word»"}',
    'password = "{«word»}"',
    'url = "https://me:$«word»@example.org/x"',
    'service.open("cache:6380,password=«word»,ssl=True")',
    'service.open("password=«word».«word2»")',
    'service.open("Pwd=«word»;")',
    'service.open("Uid=me;PWD={«word»;«word2»};")',
    'service.open("root:«word»@tcp(db:3306)/runs")',
    'service.use(device="cuda")  # «private_ipv4»',
    'service.open("/nfs/home/«word».li/data")',
    'service.open("/home/ad.example.org/«word»/data")',
    'value = os.getenv(key="SERVICE_TOKEN", default="«word»")',
    'credentials = dict(first="«word»")',
    'service.login("«word»")',
    'service.login(\n    "me",\n    "«password»",\n)',
    'service.HTTPBasicAuth("me", "«word»")',
    'alias = "«word»"\nservice.login(alias)',
    'def connect(password="«word»"): pass',
    'is_valid = service.password == "«word»"',
    '# password = "«word»"',
    "# the password is «password»",
    "# old token: «hex»",
    'payload = \'{"api_key": "«word»"}\'',
    'payload = "{\\"password\\": \\"«word»\\"}"',
    'headers = {"Authorization": "Bearer «word»"}',
    'headers = {"X-Api-Key": "«word»"}',
    'url = "https://me:«password»@example.org/x"',
    'url = "https://me:«word»@«word2»@example.org/x"',
    'url = "https://«key»@example.org/x.git"',
    'url = "https://example.org/a?access_token=«word»&page=2"',
    'url = "https://example.org/a?v=1&sig=«letters»%3D"',
    'url = "https://hooks.slack.com/services/T«upper»/B0/«word»"',
    'url = "https://discord.com/api/webhooks/«pin»/«letters»"',
    'url = "https://corp.webhook.office.com/webhookb2/«word»/IncomingWebhook/«word2»"',
    'url = "https://api.telegram.org/bot«pin»:«key35»/sendMessage"',
    'url = "postgresql+psycopg://«word»:«password»@«word2».example.org:5432/db"',
    'url = "redis://:«word»@cache:6379/0"',
    'url = "jdbc:oracle:thin:scott/«word»@db:1521"',
    'service.open("Server=db;Uid=me;Pwd=«word» «word2»;Encrypt=yes")',
    'service.open("host=db user=me password=«word» port=5432")',
    'service.open("AccountName=me;AccountKey=«pem»==;EndpointSuffix=core")',
    'text = """-----BEGIN RSA PRIVATE' + ' KEY-----\n«pem»\n«pem2»\n-----END RSA PRIVATE KEY-----"""',
    'text = (\n    "-----BEGIN CERTIFICATE-----\\n"\n    "«pem»\\n"\n'
    '    "«pem2»\\n"\n    "-----END CERTIFICATE-----"\n)',
    'service.use("«jwt»")',
    'service.use("hf' + '_«letters»")',
    'service.use("gh' + 'p_«key»")',
    'service.use("sk' + '-proj-«key»")',
    'service.use("AK' + 'IA«upper»")',
    'service.use("«hex32»-us12")',
    'service.use("«hex»")',
    'service.use("«uuid»")',
    'service.notify("«word».«word2»@example.org")',
    "# ask «word»@lab.example.university",
    'service.connect("«ipv4»", 29500)',
    'service.init("tcp://«private_ipv4»:29500")',
    "# the CUDA box at «private_ipv4»",
    'service.open("http://[«ipv6»]:8888")',
    'service.open("/home/«word»/data")',
    'service.open("/nfs/home/«word»/data")',
    'service.open("/mnt/nas/users/«word»/data")',
    'service.open("/afs/cern.ch/user/j/«word»/data")',
    'service.open("/n/home03/«word»/data")',
    'service.open("/net/filer/export/home/«word»")',
    'service.open("/home/CORP/«word»/data")',
    'service.open("/mnt/c/Users/«word» «word2»/data")',
    'service.open("/mnt/d/users/«word»/data")',
    'service.open(r"\\\\wsl$\\Ubuntu\\home\\«word»\\data")',
    'service.open("\\\\\\\\wsl.localhost\\\\Ubuntu-24.04\\\\home\\\\«word»")',
    'service.open(r"\\\\filer\\users$\\«word»\\data")',
    'service.open(r"C:\\Users\\«word» «word2»\\data")',
]
PRELUDE = "import os\nfrom unittest.mock import MagicMock\nservice, settings = MagicMock(), {}"

# Shell lines, magics, configuration files and prose. These are never run.
TEXT_TEMPLATES = [
    "%env WANDB_API_KEY=«word»",
    "%env WANDB_API_KEY «word»",
    "get_ipython().run_line_magic('env', 'WANDB_API_KEY «word»')",
    "!export db_password=«password»",
    "!tool --token «word» --epochs 3",
    "!tool --api-key=«word»",
    '!tool --password "«word» «word2»"',
    "!echo «word» | docker login --password-stdin",
    "!aws configure set aws_secret_access_key «word»",
    "!wandb login «hex»",
    "!docker login -u me -p «word»",
    "!curl -u me:«word» example.org",
    "!curl -H 'Authorization: Bearer «letters»' example.org",
    "!mysql -u me -p«word»",
    "!ssh me@«ipv4»",
    "DB_PASSWORD=«word»\nSERVICE_KEY=«word2»",
    "password: «word»",
    "password=«word»",
    "token: «key»",
    "%env SERVICE_KEY=«key»«hex»«word»",
    "private_key: |\n  «word»\n  «word2»",
    "aws_secret_access_key = «pem»",
    "My password is «password», by the way.",
    "It's broken with token='«word»'",
    'password = "«word»',
    "-----BEGIN PRIVATE" + " KEY-----\n«pem»",
    "Mail «word»@example.com.",
    "Connected to «private_ipv4».",
]


def plant_secrets(template, rng: Random):
    values = {name: generate(rng) for name, generate in GENERATORS.items() if f"«{name}»" in template}
    for name, value in values.items():
        template = template.replace(f"«{name}»", value)
    return Planted(template, list(values.values()))


def plant_all_secrets(seed):
    rng = Random(seed)
    planted = [plant_secrets(template, rng) for template in CODE_TEMPLATES]
    return Planted("\n".join(item.text for item in planted), [value for item in planted for value in item.secrets])


def find_leaks(secrets, text):
    """Return the secrets of which eight consecutive characters are in `text`."""
    return [value for value in secrets if any(value[start : start + 8] in text for start in range(len(value) - 7))]
