"""Caffe's text files: decoding, cutting into blocks that know their line, and parsing with clear errors."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from comet_graph.errors import CometError
from comet_graph.importers.caffe import files, schema
from comet_graph.importers.caffe.schema import Message

MAX_BYTES = 16 * 2**20
MAX_BLOCKS = 50_000
MAX_NESTING = 32

_STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_TOKEN = re.compile(rf"""#[^\n]*|{_STRING}|[{{}}<>"']|[\w.+-]+""")
_AFTER_A_NAME = re.compile(r"\s*[:{<]")
_FLOAT32_MAX = 3.5e38


@dataclass
class Block:
    """A whole file, or what stands between the braces of one field."""

    path: Path
    text: str
    line: int = 1
    field: str = ""

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def place_of(self, offset: int) -> str:
        line = self.line + self.text.count("\n", 0, offset)
        return f"{self.path}, line {line}"


def load(path: Path) -> Block:
    data = files.read_bytes(path, MAX_BYTES, advice="If it holds weights, pass it as --weights beside its .prototxt.")
    # Like JSON, a prototxt starts with ASCII. Comments may be in any encoding, so bytes that don't decode are no error.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\ufeff", " ").replace("\x1a", " ")  # marks left where Windows joined or ended files
    if "\0" in text:
        raise CometError(
            f"{path} is a binary file, not a prototxt. If it holds weights, pass it as --weights beside its .prototxt."
        )
    return Block(path, text)


def _tokens(block: Block) -> Iterator[tuple[int, re.Match[str]]]:
    """Words, strings and braces, each with the number of blocks around it."""
    opened: list[int] = []
    for token in _TOKEN.finditer(block.text):
        text, start = token[0], token.start()
        if text in ("'", '"'):
            raise CometError(f"{block.place_of(start)}: a string is not closed on its line. Add the closing {text}.")
        if text in ("}", ">"):
            if not opened:
                raise CometError(f"{block.place_of(start)}: this {text} closes nothing. Remove it, or add its opening.")
            opened.pop()
        if not text.startswith("#"):
            yield len(opened), token
        if text in ("{", "<"):
            opened.append(start)
            if len(opened) > MAX_NESTING:
                raise CometError(
                    f"{block.place_of(start)}: blocks are nested more than {MAX_NESTING} deep. Add the missing braces."
                )
    if opened:
        raise CometError(
            f"{block.place_of(opened[0])}: this block is never closed. "
            "Add the missing }, or copy the file again if it is truncated."
        )


def outermost_words(block: Block) -> list[str]:
    return [token[0] for depth, token in _tokens(block) if depth == 0]


def split(block: Block, fields: Collection[str]) -> tuple[list[Block], Block]:
    """Cut out the bodies of the outermost `fields`. What is left keeps its line numbers."""
    bodies: list[Block] = []
    rest: list[str] = []
    field, done, line = "", 0, block.line
    for depth, token in _tokens(block):
        if depth > 0:
            continue
        if token[0] not in "{<>}":
            field = token[0]
        elif field in fields and token[0] in "{<":
            rest.append(block.text[done : token.end()])
            line, done = line + rest[-1].count("\n"), token.end()
        elif field in fields:
            bodies.append(Block(block.path, block.text[done : token.start()], line, field))
            rest.append("\n" * bodies[-1].text.count("\n"))
            line, done = line + len(rest[-1]), token.start()
            if len(bodies) > MAX_BLOCKS:
                raise CometError(
                    f"{block.path} has more than {MAX_BLOCKS:,} layers, which is the limit. Split the net."
                )
    return bodies, Block(block.path, "".join([*rest, block.text[done:]]), block.line)


def parse(block: Block, kind: str, *, skip_unknown: bool = False) -> Message:
    message = schema.new(kind)
    try:
        text_format.Parse(block.text, message, allow_unknown_field=skip_unknown)
    except text_format.ParseError as error:
        line = block.line + (error.GetLine() or 1) - 1
        offset, problem = next(_misfits(block, message, skip_unknown), (0, ""))
        if problem and block.line + block.text.count("\n", 0, offset) <= line:
            raise CometError(f"{block.place_of(offset)}: {problem}") from None
        reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))[:200].rstrip(".")  # without its place and quotation
        raise CometError(
            f"{block.path}, line {line}: {reason}. "
            "Fields are written `name: value` or `name { ... }`, with text in straight quotes."
        ) from None
    except (ValueError, OverflowError) as error:
        raise CometError(f"{block.place}: a value in this block is not valid ({error}). Correct it.") from None
    _check_numbers(block, message)
    return message


def suggest(word: str, choices: Iterable[str], likeness: float = 0.75) -> str:
    """A question to append to a message, or nothing if no choice is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower()[:100], by_lowercase, n=1, cutoff=likeness)
    return f" Did you mean {by_lowercase[near[0]]!r}?" if near else ""


def _misfits(block: Block, message: Message, skip_unknown: bool) -> Iterator[tuple[int, str]]:
    """The fields that the schema has no place for, each as its offset and what to do about it."""
    scopes: list[tuple[Any, set[str]]] = [(message.DESCRIPTOR, set())]  # each open block's type, and its fields so far
    field = None
    for depth, token in _tokens(block):
        del scopes[depth + 1 :]
        (kind, seen), word = scopes[depth], token[0][:100]
        if word in ("{", "<"):
            scopes.append((field and field.message_type, set()))
        elif kind is None or word in ("}", ">"):
            field = None
        elif _AFTER_A_NAME.match(block.text, token.end()):
            field = kind.fields_by_name.get(word)
            if field is None and not skip_unknown:
                fix = suggest(word, kind.fields_by_name) or " Correct or remove it; it may belong to a fork of Caffe."
                yield token.start(), f"{kind.name} has no field {word!r}.{fix}"
            elif field is not None and word in seen and not hasattr(getattr(schema.new(kind.name), word), "extend"):
                yield token.start(), f"{word} is given twice. Remove one."
            seen.add(word)
        elif field is not None and (enum := field.enum_type) is not None:
            if word not in (*enum.values_by_name, *map(str, enum.values_by_number)):
                choices = ", ".join(enum.values_by_name)
                yield token.start(), f"{field.name} cannot be {word}. Write one of {choices}, without quotes."
            field = None


def _check_numbers(block: Block, message: Message) -> None:
    for field, content in message.ListFields():
        if field.name == "clip_param" or field.type not in (field.TYPE_DOUBLE, field.TYPE_MESSAGE):
            continue
        for item in content if hasattr(content, "extend") else [content]:
            if field.type == field.TYPE_MESSAGE:
                _check_numbers(block, item)
            elif not abs(item) < _FLOAT32_MAX:
                raise CometError(f"{block.place}: {field.name} is {item} in this block. Give a finite float32 number.")
