"""Tells from a class's bytecode, without running any of it, whether it splits or shuffles its data."""

import dis
import inspect
import re
from collections.abc import Iterator
from itertools import groupby
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..core.passive import attribute, class_attribute, is_a

_RANK = re.compile("rank|world|replicas|process_index|num_processes", re.IGNORECASE)
_PARTS = re.compile("world|replicas|num_processes", re.IGNORECASE)
_SHUFFLING = {"shuffle", "randperm", "permutation", "multinomial"}
_WORK = ("CALL", "CALL_FUNCTION", "CALL_METHOD", "CALL_KW", "CALL_FUNCTION_KW", "BINARY_SUBSCR")


def names_in(value: Any, method: str) -> set[str]:
    """The attributes and globals that a method of `value` refers to."""
    return {name for code in _code_of(value, method) for name in code.co_names}


def shuffles(value: Any) -> bool:
    """Whether a sampler or a stream is set to shuffle, or else has code that does."""
    if type(setting := attribute(value, "shuffle")) is bool:
        return setting
    if is_a(value, RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        return True
    return not _SHUFFLING.isdisjoint(names_in(value, "__iter__"))


def splits_by_rank(dataset: Any) -> bool:
    """Whether the data set takes every n-th of something, with the rank as its place."""
    return any(
        _splitting_line(dataset, code)
        for method in ("__init__", "__iter__")
        for code in _code_of(dataset, method)
    )


def discards(stream: Any) -> str:
    """Whether a stream prepares every sample before it keeps its rank's: "yes", "maybe", or empty for no."""
    for code in _code_of(stream, "__iter__"):
        if not (line := _splitting_line(stream, code)) or (choice := _choice_in(line)) is None:
            continue
        instructions = list(dis.get_instructions(code))
        if not any(_works(one) for one in instructions if one.offset > choice):
            return "yes"
        before = [one for one in instructions if one.offset < choice]
        loop = max((one.offset for one in before if one.opname == "FOR_ITER"), default=choice)
        if any(_works(one) for one in before if loop < one.offset < line[0].offset):
            return "maybe"
        if any(_is_lazy(stream, name) for name in _names(before)):
            return "maybe"
    return ""


def _code_of(value: Any, method: str) -> Iterator[CodeType]:
    function = class_attribute(value, method)
    found = [function.__code__] if type(function) is FunctionType else []
    for code in found:
        yield code
        found += [constant for constant in code.co_consts if type(constant) is CodeType]


def _splitting_line(dataset: Any, code: CodeType) -> list[dis.Instruction]:
    """The first line that names the rank beside `%` and a comparison, `islice` or a slice with a step."""
    if not any(map(_RANK.search, (*code.co_names, *code.co_varnames, *code.co_freevars))):
        return []
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for _, grouped in groupby(dis.get_instructions(code), lambda one: lines.get(one.offset)):
        names = _names(line := list(grouped))
        parts = [attribute(dataset, name) for name in names if _PARTS.search(name)]
        if any(map(_RANK.search, names)) and not any(type(count) is int and count == 1 for count in parts):
            stepped = any(one.opname == "BUILD_SLICE" and one.arg == 3 for one in line)
            if stepped or _choice_in(line) is not None:
                return line
    return []


def _choice_in(line: list[dis.Instruction]) -> int | None:
    """The offset at which a line drops the items that are another rank's."""
    if "islice" in _names(line):
        return next((one.offset for one in line if one.opname in _WORK and one.arg == 4), None)
    remainders = [one.offset for one in line if one.opname == "BINARY_MODULO" or one.argrepr == "%"]
    comparisons = (one.offset for one in line if one.opname == "COMPARE_OP")
    return next((offset for offset in comparisons if remainders and offset > remainders[0]), None)


def _names(instructions: list[dis.Instruction]) -> list[str]:
    loaded = (
        one.argval for one in instructions if one.opname.startswith("LOAD_") and "CONST" not in one.opname
    )
    # From Python 3.13 on, one instruction may load two names.
    return [
        name for value in loaded for name in (value if type(value) is tuple else [value]) if type(name) is str
    ]


def _works(instruction: dis.Instruction) -> bool:
    return instruction.opname in _WORK or (instruction.opname == "BINARY_OP" and instruction.argrepr == "[]")


def _is_lazy(stream: Any, name: str) -> bool:
    """Whether that attribute of `stream` does its work as it is iterated."""
    method = class_attribute(stream, name)
    if type(method) is FunctionType:
        return bool(method.__code__.co_flags & inspect.CO_GENERATOR)
    return is_a(attribute(stream, name), IterableDataset, GeneratorType)
