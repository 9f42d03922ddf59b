"""How ops are defined, and the `Dialect` that collects them.

Each file of ops has one `Family`, which is its `@op` decorator. The `pl` namespace, the front end, the checks, the
simulator and the list in the manual all read what that decorator is given.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from harness.core.dtypes import DataType
from harness.core.versions import Version
from harness.ir import enums
from harness.ir.op import Dtypes, Op
from harness.ops.limits import NO_LIMITS, Limits
from harness.ops.operands import kinds_of, role_of

Rule = TypeVar("Rule", bound=Callable[..., Any])
Check = Callable[..., None]  # It takes a `WrittenCall`, and by keyword the arguments that the kernel gave.


def dtypes(a2a3: str, a5: str = "") -> Dtypes:
    """The dtypes that an op takes on a2a3, and those that a5 adds."""
    return {
        "a2a3": frozenset(DataType[name] for name in a2a3.split()),
        "a5": frozenset(DataType[name] for name in f"{a2a3} {a5}".split()),
    }


def first_paragraph(function: Callable[..., Any]) -> str:
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())


class _Text(str):
    """Shown as it is, with no quotes."""

    __repr__ = str.__str__


def _shown(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    if hasattr(default, "name"):  # A dtype, or a member of one of the language's enumerations.
        default = _Text(f"pl.{type(default).__name__}.{default.name}")
    return parameter.replace(annotation=_Text(" | ".join(kinds_of(parameter.annotation))), default=default)


class KernelName:
    """A name that has a meaning only inside a kernel. To `help` and to editors it looks like a function."""

    def __init__(self, written: str, signature: inspect.Signature, says: str) -> None:
        self.__name__, self.__doc__ = written, says
        self.declared = signature

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature([_shown(parameter) for parameter in self.declared.parameters.values()])

    def __get__(self, instance: object, owner: type | None = None) -> KernelName:
        """Having this is what makes `help` show a signature."""
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self} has a meaning only in the body of a kernel")

    def __repr__(self) -> str:
        return self.__name__


class Definition(NamedTuple):
    """The part of an op that is code, and so stays out of the IR."""

    rule: Callable[..., Any]
    signature: inspect.Signature  # Without the site.
    says: str
    checks: Sequence[Check]
    limits: Limits
    family: str


def written(spelling: str) -> str:
    """As users write it: "tile.add" is `pl.tile.add`, and "pld_tile.put" is `pld.tile.put`."""
    return spelling.replace("pld_", "pld.") if spelling.startswith(("pl.", "pld")) else f"pl.{spelling}"


class Spelling(KernelName):
    """An op as a kernel names it: `pl.add`, `pl.tile.add` and `pl.tensor.add` are three spellings of one op."""

    def __init__(self, op: Op, definition: Definition, key: str) -> None:
        super().__init__(written(key), definition.signature, definition.says)
        self.op, self.checks = op, definition.checks
        self.namespace, self.name = key.split(".")


class Family:
    """The ops of one file, under the heading that they have in the manual."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.definitions: list[tuple[Op, Definition]] = []

    def __call__(
        self,
        spellings: str,
        dtypes: Dtypes | None = None,
        *,
        says: str = "",
        checks: Sequence[Check] = (),
        limits: Limits = NO_LIMITS,
        **declared: Any,
    ) -> Callable[[Rule], Rule]:
        """Define an op by its rule.

        The rule takes a `Site` and then the op's own parameters, whose annotations say what each accepts and what it is
        for (see `operands.KINDS` and `operands.ROLES`). It raises `Fault` if the call is wrong. Otherwise it returns a
        `Plan`, or the value of the call if that is a constant or is made of other ops (`Site.call`).

        A rule is asked twice: by the front end, which keeps the plan's types and effects, and by lowering, which keeps
        its function. So it must depend on nothing but its site and its arguments.

        Args:
            spellings: such as "pl.load tile.load"; "*.add" is short for pl, tile and tensor. The namespace "ir" holds
                the ops that only the front end writes.
            says: one sentence for `help` and the manual. By default, the first paragraph of the rule's docstring.
            checks: what the real compiler demands of a call beyond what the rule needs: see `written`.
            limits: the dtypes and shapes that the card has for it, and the assembler of PyPTO 2026-08 refuses.
            dtypes, declared: fields of `Op`, which explains them.
        """
        names = tuple(
            expanded
            for spelling in spellings.split()
            for expanded in dict.fromkeys(spelling.replace("*", namespace) for namespace in ("pl", "tile", "tensor"))
        )

        def define(rule: Rule) -> Rule:
            _site, *parameters = inspect.signature(rule).parameters.values()
            defined = Op(
                spellings=names,
                name=names[0].split(".")[1],
                parameters=tuple(parameter.name for parameter in parameters),
                roles=tuple(role_of(parameter.annotation) for parameter in parameters),
                levels=frozenset(name.split(".")[0] for name in names) & {"tile", "tensor"},
                dtypes=dtypes,
                **declared,
            )
            signature = inspect.Signature(parameters)
            self.definitions.append(
                (defined, Definition(rule, signature, says or first_paragraph(rule), checks, limits, self.title))
            )
            return rule

        return define


def _with_default(parameter: inspect.Parameter, defaults: Mapping[str, Any]) -> inspect.Parameter:
    """The list of versions gives a member of an enumeration by its name."""
    default = defaults.get(parameter.name, parameter.default)
    if parameter.name in defaults and (kind := getattr(enums, kinds_of(parameter.annotation)[0], None)):
        default = kind[default]
    return parameter.replace(default=default)


class Dialect:
    """The ops as one version of PyPTO has them.

    It also has the names that only other versions have, so that a kernel which uses one is told so, and still runs.
    """

    def __init__(self, families: Iterable[Family], version: Version) -> None:
        self.version = version
        self.definitions: dict[Op, Definition] = {}
        self.spellings: dict[str, Spelling] = {}
        for op, definition in (each for family in families for each in family.definitions):
            defaults = version.defaults(written(op.spellings[0]))
            parameters = definition.signature.parameters.values()
            signature = inspect.Signature([_with_default(each, defaults) for each in parameters])
            self.definitions[op] = definition._replace(signature=signature)
            for key in op.spellings:
                if key in self.spellings:
                    raise ValueError(f"{key} is defined twice")
                self.spellings[key] = Spelling(op, definition, key)

    def op(self, spelling: str) -> Op:
        return self.spellings[spelling].op

    def near_op(self, of: Op) -> Op | None:
        """The op that `of.near` names, in a namespace that they share."""
        keys = (f"{spelling.split('.')[0]}.{of.near}" for spelling in of.spellings)
        return next((self.op(key) for key in keys if key in self.spellings), None)
