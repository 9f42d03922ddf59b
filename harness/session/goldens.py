"""`--cache-goldens`: keeps each golden's results on disk, and gives them back while nothing that it used has changed.

An entry's name is a digest of the inputs, and of the code and values that the golden can reach. The entry also has the
files and the entries of `params` that the golden really read, which must be the same for it to count.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from harness.core.files import ignored_folder, replacing, trim
from harness.fingerprints import CACHE_FOLDER, FileReads, digest, file_digest, installation
from harness.report.facts import Facts
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options

if TYPE_CHECKING:
    from harness.case_run import CaseRun
    from harness.fingerprints.code import CodeIndex
    from harness.verdict import Reference

_SUFFIX = ".golden"  # A file has the SHA-256 of the rest, and then a pickle. Its name holds the version of pto-harness.
_FROM_CACHE, _COMPUTED = "taken from the cache", "computed and kept"


class GoldenCache(Observer):
    def __init__(self, options: Options) -> None:
        if options["golden-cache-cap"] < 1:
            raise ValueError(f"--golden-cache-cap must be 1 MiB or more, not {options['golden-cache-cap']}")
        super().__init__(options)
        self.folder = options.path("golden-cache-dir") or options.root / CACHE_FOLDER / "goldens"
        self._index: CodeIndex | None = None  # Made for the first case, when the conftests have set the search path.
        self._unsaved: tuple[Reference, Path, dict[str, Any]] | None = None
        self._fates, self.total = Counter[str](), Counter[str]()

    def reference(self, run: CaseRun, function: Callable[..., object], compute: Callable[[], Reference]) -> Reference:
        """The golden's results from the cache, or else from `compute`, which runs the golden `function`."""
        try:
            path = self.folder / (self._key(run) + _SUFFIX)
        except Exception as error:  # Pickling a user's object can raise anything.
            self._fates[f"not kept, as we cannot tell all that it uses ({error})"] += 1
            return compute()
        with suppress(Exception):  # An entry that is missing or damaged is a miss.
            reference, used = _load(path, _substitutes(run, function))
            has_same_files = all(file_digest(file) == found for file, found in used["files"].items())
            if has_same_files and used["params"] == _params_digest(run.case.params, used["names"]):
                self._fates[_FROM_CACHE] += 1
                # It was kept before the verdict had made its wide run, which is worth keeping too.
                self._unsaved = None if used["was_judged"] else (reference, path, used)
                os.utime(path)
                return reference  # type: ignore[no-any-return]
        return self._compute(run, compute, path)

    def _key(self, run: CaseRun) -> str:
        import torch

        from harness.fingerprints.code import UNSEEN_READS, CodeIndex
        from harness.fingerprints.values import ValueWalk, tensor_digest

        self._index = self._index or CodeIndex(sys.path)
        walk = ValueWalk()
        others = {name: value for name, value in run.case.params.items() if not _is_plain(value)}
        values = walk.of_method(run.case, "compute_expected", others, leave_out="params")
        # The source adds what imports do, such as registering an op, and the modules that are yet to be imported.
        reach = self._index.reach(walk.files, walk.names if walk.imports_late else ())
        if reach.has_unseen_reads or walk.names & UNSEEN_READS:
            raise ValueError("it may read files outside Python")
        inputs = [(name, tensor_digest(tensor)) for name, tensor in (run.inputs or {}).items()]
        outputs = [(spec.name, spec.dtype, spec.is_output) for spec in run.tensors]
        of_torch = tensor_digest(torch.get_rng_state()), torch.get_default_dtype(), torch.get_float32_matmul_precision()
        return digest(installation(), values, reach.digest, inputs, outputs, of_torch)

    def _compute(self, run: CaseRun, compute: Callable[[], Reference], path: Path) -> Reference:
        case, params, reads = run.case, run.case.params, FileReads()
        case.params = watched = _WatchedParams(params)
        attributes = dict(vars(case))
        try:
            with reads.noting():
                reference = compute()
            entries = dict(dict.items(watched))
            is_unchanged = _is_same(vars(case), attributes) and _is_same(entries, params)
        finally:
            case.params = params
        files = {file: found for each in reads.files.values() for file, found in each.items()}
        used = {"files": files, "names": watched.names, "params": _params_digest(params, watched.names)}
        if reads.outside or not is_unchanged:
            params.update(entries)
            self._fates["not kept, as it changes its case or uses another program"] += 1
        else:
            self._unsaved = reference, path, used
        return reference

    def case_ended(self, run: CaseRun, progress: Callable[[str], None]) -> None:
        unsaved, self._unsaved = self._unsaved, None
        if unsaved is None or unsaved[0] is not run.reference:
            return
        reference, path, used = unsaved
        is_new, cap = "was_judged" not in used, self.options["golden-cache-cap"] << 20
        try:
            used["was_judged"] = run.verdict is not None
            if not self.options["golden-cache-dir"]:
                ignored_folder(self.options.root / CACHE_FOLDER)
            _save(path, (reference, used), _substitutes(run, reference.golden.function), cap)
            self._fates[_COMPUTED] += is_new
        except Exception as error:
            self._fates[f"not kept: {error}"] += is_new

    def take(self, test: str) -> Any:
        taken, self._fates = self._fates, Counter()
        return dict(+taken)

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        for part in parts:
            self.total.update(part)

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        _trim(self.folder, self.options["golden-cache-cap"] << 20)
        lines = [f"{count} golden{'s' * (count != 1)} {fate}" for fate, count in self.total.most_common(10)]
        return Conclusion("pto-harness --cache-goldens", lines or ["No golden of a case was run."])


class _WatchedParams(dict[str, Any]):
    """Notes which entries are read, so that cases which differ only in a tile size share their golden."""

    names: frozenset[str] | None = frozenset()  # None once it has been used as a whole.

    def __bool__(self) -> bool:
        return bool(dict.__len__(self))


def _watch(method: str, by_name: bool) -> None:
    def watched(params: _WatchedParams, *args: Any) -> Any:
        params.names = params.names | {args[0]} if by_name and params.names is not None else None
        return getattr(dict, method)(params, *args)

    setattr(_WatchedParams, method, watched)


for _method in "__getitem__", "__contains__", "get", "setdefault", "pop":
    _watch(_method, by_name=True)
for _method in "__iter__", "__len__", "__repr__", "__eq__", "__ne__", "keys", "items", "values":
    _watch(_method, by_name=False)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in (bool, int, float, str)  # type: ignore[call-overload]


def _params_digest(params: Mapping[str, Any], names: Iterable[str] | None) -> str:
    """A digest of the params with plain values. The others, such as functions, are part of the entry's name."""
    read = params if names is None else sorted(names)
    return digest(bool(params), [(name, name in params, _is_plain(params.get(name)) and params[name]) for name in read])


def _is_same(now: Mapping[str, object], before: Mapping[str, object]) -> bool:
    return now.keys() == before.keys() and all(now[name] is before[name] for name in now)


def _substitutes(run: CaseRun, function: object) -> dict[str, object]:
    """What an entry only names, as whoever loads it has the same at hand."""
    memory = {f"input {name}": tensor.untyped_storage() for name, tensor in (run.inputs or {}).items()}
    return {"golden": function, "inputs": run.inputs, **memory, **{f"spec {spec.name}": spec for spec in run.tensors}}


def _storage(array: Any) -> Any:
    return sys.modules["torch"].from_numpy(array).clone().untyped_storage()


def _tensor(storage: Any, dtype: Any, *layout: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype).set_(storage, *layout)


def _save(path: Path, entry: object, substitutes: Mapping[str, object], cap: int) -> None:
    import torch

    names = {id(each): name for name, each in substitutes.items()}

    class Saving(pickle.Pickler):
        """Tensors that share memory still do when they are loaded."""

        def persistent_id(self, value: object) -> str | None:
            return names.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                x = value.resolve_conj()
                return _tensor, (x.untyped_storage(), x.dtype, x.storage_offset(), x.shape, x.stride())
            if isinstance(value, torch.UntypedStorage):
                return _storage, (_tensor(value, torch.uint8).numpy(),)
            return (resolve_name, (f"torch:ops.{value}",)) if type(value).__module__ == "torch._ops" else NotImplemented

    Saving(payload := io.BytesIO(), protocol=5).dump(entry)
    if payload.tell() > cap:
        raise ValueError("it is larger than --golden-cache-cap")
    _trim(path.parent, cap - payload.tell())
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(hashlib.sha256(payload.getbuffer()).digest())
        file.write(payload.getbuffer())


def _load(path: Path, substitutes: Mapping[str, object]) -> Any:
    class Loading(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return substitutes[name]

    with path.open("rb") as file:
        checksum, payload = file.read(32), file.read()
    if hashlib.sha256(payload).digest() != checksum:
        raise ValueError(f"{path} is damaged")
    return Loading(io.BytesIO(payload)).load()


def _trim(folder: Path, room: int) -> None:
    """An entry's time of change is that of its last use."""
    with suppress(OSError):
        trim(folder.glob("?" * 32 + _SUFFIX), room)
