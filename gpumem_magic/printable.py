"""Makes untrusted text safe to print."""


def replace_unprintable(text: str) -> str:
    """Replace control characters, except line feeds, and lone surrogates with spaces."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)
