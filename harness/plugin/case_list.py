"""Reads a class's `CASES` list. An entry whose parameters hold Hypothesis strategies is a search over shapes."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from random import Random
from typing import TYPE_CHECKING, Any

from harness.core.case import PTOTestCase
from harness.core.config import RunConfig, overlay
from harness.core.names import choose
from harness.core.ranks import DistributedConfig
from harness.core.rings import RING_RULES
from harness.core.source import signature_of

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


_REPLAY_DRAWS = 1000


def is_strategy(value: object) -> bool:
    strategies = sys.modules.get("hypothesis.strategies")
    return strategies is not None and isinstance(value, strategies.SearchStrategy)


def has_strategy(value: object) -> bool:
    """Whether a value is a strategy or holds one, as `{"shape": [st.integers(1, 99), 64]}` does."""
    if type(value) is dict:
        return any(map(has_strategy, value.values()))
    if isinstance(value, list | tuple):
        return any(map(has_strategy, value))
    return is_strategy(value)


def _as_strategy(value: Any) -> SearchStrategy[Any]:
    from hypothesis import strategies

    if isinstance(value, strategies.SearchStrategy):
        return value
    if not has_strategy(value):
        return strategies.just(value)
    if isinstance(value, dict):
        # Through a tuple, as `fixed_dictionaries` may shuffle the keys.
        return _as_strategy(tuple(value.values())).map(lambda drawn: dict(zip(value, drawn, strict=True)))
    return strategies.tuples(*map(_as_strategy, value)).map(list if isinstance(value, list) else tuple)


def as_source(value: Any) -> str:
    """Python that gives `value`, for the types that an entry usually holds."""
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, RunConfig):
        unset = RunConfig()
        changed = [each.name for each in fields(value) if getattr(value, each.name) != getattr(unset, each.name)]
        return f"RunConfig({', '.join(f'{name}={as_source(getattr(value, name))}' for name in changed)})"
    if type(value) is dict:
        return "{" + ", ".join(f"{as_source(key)}: {as_source(each)}" for key, each in value.items()) + "}"
    if type(value) in (list, tuple):
        items = ", ".join(map(as_source, value))
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if callable(value) and str(name := getattr(value, "__name__", "")).isidentifier():
        return name  # A function or a kernel, which the test's file probably knows by that name.
    return f'"{value}"' if isinstance(value, str) and re.fullmatch(r"[\w .-]*", value) else repr(value)


def _example(entry: CaseEntry, params: object) -> CaseEntry:
    """An ordinary entry. Inputs are seeded by the name, so pasted under the same name it gets the same inputs."""
    if not isinstance(params, Mapping):
        raise TypeError(f"a strategy that stands for `params` must give a dict, not a {type(params).__name__}")
    drawn = {key: as_source(value) for key, value in params.items() if key not in entry.params}
    words = (key + "_".join(re.findall(r"[\w.+-]+", text)) for key, text in drawn.items())
    return replace(entry, name="-".join([entry.name, *words]), params=dict(params), search=None, drawn=drawn)


def to_paste(example: CaseEntry) -> str:
    kept = {key: value for key, value in example.written.items() if key in ("platforms", "config")}
    return as_source({"name": example.name, "params": example.params, **kept}) + ","


def _find(
    examples: SearchStrategy[CaseEntry], condition: Callable[[CaseEntry], bool], tries: int, seed: str
) -> CaseEntry | None:
    from hypothesis import Phase, Verbosity, errors, find, settings

    phases = [Phase.generate, Phase.shrink]
    chosen = settings(max_examples=tries, phases=phases, deadline=None, database=None, verbosity=Verbosity.quiet)
    try:
        return find(examples, condition, settings=chosen, random=Random(seed))
    except errors.NoSuchExample:
        return None


def shrink_to_failure(entry: CaseEntry, fails: Callable[[CaseEntry], bool], seed: int) -> None:
    """Call `fails` on drawn examples. Once it has returned True, the last example for which it does is the smallest."""
    from hypothesis import errors

    examples = _as_strategy(entry.search).map(lambda params: _example(entry, params))
    with suppress(errors.Flaky):  # A kernel that fails only now and then has failed all the same.
        _find(examples, fails, entry.examples, f"{seed} {entry.name}")


def draw_again(entry: CaseEntry, drawn: Mapping[str, str]) -> CaseEntry | None:
    """The example that a bundle describes. Plain values are read from their text, and others are searched for."""
    plain = {}
    for key, text in drawn.items():
        with suppress(ValueError, SyntaxError):
            plain[key] = ast.literal_eval(text)
    examples = _as_strategy(entry.search).map(lambda params: _example(entry, {**params, **plain}))
    return _find(examples, lambda example: example.drawn == drawn, _REPLAY_DRAWS, "")


_ENTRY_KEYS = ("name", "params", "platforms", "manual", "config", "marks", "examples")
_EXAMPLES = 50
_CONFIG_KEYS = ("runtime_env", "runtime", "rtol", "atol", "case_timeout", "aicpu_thread_num")
_RANK_KEYS = ("ranks", "device_count", "num_sub_workers")  # The second is upstream's name for the first.


@dataclass(frozen=True)
class CaseEntry:
    name: str
    params: Mapping[str, Any]  # Without those that are strategies.
    platforms: Sequence[str] | None
    manual: bool | Sequence[str]
    config: RunConfig
    marks: Sequence[Any]
    written: Mapping[str, Any]  # The entry as the user wrote it.
    search: object  # Its `params` with their Hypothesis strategies. None if it has none.
    examples: int  # How many a search tries.
    drawn: Mapping[str, str] = field(default_factory=dict)  # In one example of a search: what it drew, as Python text.


def read_entries(cases: object) -> list[CaseEntry]:
    """Raises a ValueError that names the entry at fault."""
    if not isinstance(cases, list | tuple) or not cases:
        raise ValueError("CASES must be a list of one or more dicts")
    entries: dict[str, CaseEntry] = {}
    for index, raw in enumerate(cases):
        try:
            entry = _read_entry(raw)
            if entries.setdefault(entry.name, entry) is not entry:
                raise ValueError(f"an earlier entry is named {entry.name!r} too")
        except (ValueError, TypeError) as error:
            raise ValueError(f"CASES[{index}]: {error}") from None
    return list(entries.values())


def _mapping(what: str, value: object, keys: Sequence[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be a dict, not a {type(value).__name__}")
    for key in value if keys else ():
        choose(f"key of {what}", key, keys or ())
    return dict(value)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _read_entry(raw: object) -> CaseEntry:
    entry = _mapping("an entry", raw, _ENTRY_KEYS)
    name = entry.get("name")
    if not isinstance(name, str) or not name or not name.isprintable() or "::" in name:
        raise ValueError("each entry needs a `name`: one line of text, without '::'")
    manual = entry.get("manual") or False
    params, examples = entry.get("params", {}), entry.get("examples", _EXAMPLES)
    search = params if has_strategy(params) else None
    if "examples" in entry and search is None:
        raise ValueError("`examples` is for an entry whose `params` hold Hypothesis strategies, and these hold none")
    if type(examples) is not int or examples < 1:
        raise ValueError(f"`examples` must be a whole number, 1 or more, not {examples!r}")
    plain = {} if is_strategy(params) else _mapping("params", params)
    return CaseEntry(
        name=name,
        params={key: value for key, value in plain.items() if not has_strategy(value)},
        platforms=None if entry.get("platforms") is None else _listed(entry["platforms"]),
        manual=manual if isinstance(manual, bool) else _listed(manual),
        config=_read_config(entry.get("config", {})),
        marks=_listed(entry.get("marks", [])),
        written=entry,
        search=search,
        examples=examples,
    )


def _read_config(raw: object) -> RunConfig:
    if isinstance(raw, RunConfig):
        return raw
    config = _mapping("config", raw, (*_CONFIG_KEYS, *_RANK_KEYS))
    if distributed := _read_ranks({key: config.pop(key) for key in _RANK_KEYS if key in config}):
        config["distributed_config"] = distributed
    rings = _mapping("runtime_env", config.pop("runtime_env", {}), list(RING_RULES))
    return RunConfig(**config, **rings)


def _read_ranks(given: dict[str, Any]) -> DistributedConfig | None:
    """A count past the limit is left for the case to report, so that the other cases of the class still run."""
    ranks, sub_workers = given.get("ranks", given.get("device_count", 1)), given.get("num_sub_workers", 0)
    if type(ranks) is not int or ranks < 1:
        raise ValueError(f"the number of ranks must be a whole number, 1 or more, not {ranks!r}")
    if given.get("device_count", ranks) != ranks:
        raise ValueError(f"ranks is {ranks} and device_count is {given['device_count']}: give only one of them")
    if "ranks" not in given and (ranks, sub_workers) == (1, 0):
        return None
    return DistributedConfig(range(ranks), sub_workers)


def _constructor_keywords(cls: type) -> set[str]:
    """The names that the user's constructors take, following `**kwargs` up to ours."""
    names: set[str] = set()
    for base in cls.__mro__[: cls.__mro__.index(PTOTestCase)]:
        if "__init__" in vars(base):
            parameters = list(signature_of(vars(base)["__init__"]).parameters.values())[1:]
            names.update(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return names


def build_case(cls: type[PTOTestCase], entry: CaseEntry) -> PTOTestCase:
    """The constructor already sees `self.params`, and gets as keywords those of them that it names."""
    case = cls.__new__(cls)
    case._case_name, case.params = entry.name, dict(entry.params)
    keywords = _constructor_keywords(cls)
    arguments = {"params": case.params, **entry.params}
    cls.__init__(case, **{name: value for name, value in arguments.items() if name in keywords})
    case.config = overlay(case.config, entry.config)
    return case
