"""Jinja as Transformers sets it up for chat templates, with each template's own text traced."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from partywall.core.errors import SetupError
from partywall.text.traced import Traced, concat, filled, own, trace_of


class Rejected(Exception):
    """The template called `raise_exception`."""


class Program:
    """One compiled template. It renders a `Traced` string."""

    def __init__(self, source: str) -> None:
        environment = _Environment()
        try:
            tree = environment.parse(source)
            self.variables = frozenset(jinja2.meta.find_undeclared_variables(tree))
            traced = _TraceLiterals().visit(environment.parse(source)).set_environment(environment)
            self.render: Callable[..., str] = environment.from_string(traced).render
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template is not valid, at line {error.lineno}: {error.message}"
            ) from None


class _Environment(ImmutableSandboxedEnvironment):
    concat = staticmethod(concat)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        self.filters |= {"tojson": _to_json, "join": _join, "replace": _replace, "_own": _own}
        self.filters["safe"] = str  # nothing is HTML here, and Jinja's own would escape what is joined to it
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (fill := super().wrap_str_format(value)) is None:
            return None
        return lambda *values, **named: (
            fill(*values, **named) if named else filled(value.__self__, fill, values)
        )


class _TraceLiterals(NodeTransformer):
    def visit_Const(self, node: nodes.Const) -> nodes.Expr:  # noqa: N802
        return _filtered(node, "_own") if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:  # noqa: N802
        return _filtered(nodes.Const(node.data, lineno=node.lineno), "_own")

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:  # noqa: N802
        return _filtered(nodes.List([self.visit(part) for part in node.nodes], lineno=node.lineno), "join")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@jinja2.pass_context  # or Jinja would work it out while compiling, and keep a plain string
def _own(_: Context, text: str) -> str:
    return own(text)


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Iterable[Any], d: str = "", attribute: Any = None) -> str:
    return _traced(d).join(map(str, map(make_attrgetter(environment, attribute), items)))


def _replace(text: Any, old: Any, new: Any, count: int | None = None) -> str:
    return _traced(text).replace(str(old), str(new), -1 if count is None else count)


def _traced(value: Any) -> Traced:
    text = str(value)
    return Traced(text, trace_of(text))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise Rejected(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
