"""The bytes that each token stands for. A token may hold part of a character, so text comes later."""

import re

import tokenizers

# Some tokenizers flag these as special, but a grammar's trigger and a raw completion show them.
MARKERS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"})

# Some checkpoints don't flag markup such as <tool_response> as special, though it frames a turn.
_MARKUP = re.compile(r"<\S+>|\[\S+\]|\uff5c\S+\uff5c")

# Gemma has a token for each of these tags, which are ordinary text to it.
_HTML = re.compile(
    "</?(table|caption|t(head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[abisu]|su[bp]|code"
    "|html|body|img|span|bbox|ul|li|div|iframe|footer)>"
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible byte as itself, and the others as U+0100 and up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_LEVEL = str.maketrans(byte_level_alphabet())


class Vocabulary:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._hidden = {
            n for n, token in self._added.items() if token.special and token.content not in MARKERS
        }
        # In any other vocabulary, <s> and </s> frame a text.
        has_html = any(token.content == "<blockquote>" for token in self._added.values())
        self.controls: dict[int, str] = {
            n: token.content
            for n, token in self._added.items()
            if token.special
            or (_MARKUP.fullmatch(token.content) and not (has_html and _HTML.fullmatch(token.content)))
        }
        decoder = tokenizer.decoder
        self._byte_level = decoder is not None and decoder.decode(["a", "\u0120b"]) == "a b"
        # SentencePiece puts a space before a text, which is not part of it.
        self.opens_with_space = decoder is not None and decoder.decode(["\u2581a"]) == "a"

    def spelling(self, token_id: int) -> bytes:
        """Empty for an id in the padding of the model's output layer."""
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        token: str = self._tokenizer.id_to_token(token_id) or ""
        if self._byte_level:
            try:
                return token.translate(_BYTE_LEVEL).encode("latin-1")
            except UnicodeEncodeError:  # not in the alphabet, so it is spelled as itself
                return token.encode()
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("\u2581", " ").encode()

    def visible(self, token_id: int) -> bytes:
        """What the token adds to a reply: nothing, if it is special and no marker."""
        return b"" if token_id in self._hidden else self.spelling(token_id)

    def label(self, token_id: int) -> str:
        """The token as logprobs show it. Part of a character is shown as its bytes, as OpenAI does."""
        spelling = self.spelling(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def count_characters(data: bytes) -> int:
    """Each character counts at its first byte, whichever tokens hold the rest."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
