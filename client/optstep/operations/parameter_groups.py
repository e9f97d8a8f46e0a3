"""Resolving the paths in users' parameter groups to full tensor names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from optstep.errors import InvalidArgument, quote
from optstep.rules import Rule
from optstep.settings import Group
from optstep.tensors.layout import MASTER, STEP, Key

Rules = Rule | Sequence[Group | tuple[Sequence[str] | None, Rule | None]]


def resolve_groups(rules: Rules, names: Sequence[str]) -> tuple[Group, ...]:
    """Return groups that list their members of `names` explicitly.

    `rules` is one rule for all tensors, or groups. A group's names may be path prefixes, or None for all other tensors.
    """
    if isinstance(rules, Rule):
        return (Group(tuple(names), rules),)
    pairs: Any = [rules] if isinstance(rules, Group) else rules
    if not isinstance(pairs, list | tuple) or not all(map(_is_group, pairs)):
        raise InvalidArgument(
            f"pass a rule, such as optstep.Adam(lr=0.001), or a list of optstep.Group(names, rule), not {rules!r:.120}"
        )
    groups = [Group(*pair) for pair in pairs]
    names_by_path = _index_paths(names)
    group_members = [None if group.names is None else _expand_paths(group.names, names_by_path) for group in groups]
    grouped_names = {name for members in group_members for name in members or ()}
    remaining_names = tuple(name for name in names if name not in grouped_names)
    return tuple(
        Group(remaining_names if members is None else members, group.rule)
        for members, group in zip(group_members, groups, strict=True)
    )


def iter_preserved_state(old_groups: Sequence[Group], new_groups: Sequence[Group]) -> Iterator[Key]:
    """Yield the key of each state tensor that, if it exists, is preserved when the groups change."""
    rule_types = {name: type(rule) for names, rule in old_groups for name in names or ()}
    for names, rule in new_groups:
        for name in (names or ()) if rule else ():
            yield MASTER, name
            if rule and rule_types.get(name) is type(rule):
                yield from ((role, name) for role in (STEP, *rule.slots))


def _is_group(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], Rule | None)


def _index_paths(names: Sequence[str]) -> dict[str, list[str]]:
    """Map each name to itself, and each other dotted prefix to the names that start with it."""
    names_by_prefix: dict[str, list[str]] = {}
    for name in names:
        prefix = name
        while "." in prefix:
            prefix = prefix.rpartition(".")[0]
            names_by_prefix.setdefault(prefix, []).append(name)
    return names_by_prefix | {name: [name] for name in names}


def _expand_paths(paths: Any, names_by_path: Mapping[str, list[str]]) -> tuple[str, ...]:
    members = []
    for path in map(str, paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]):
        if path not in names_by_path:
            raise InvalidArgument(f"a group names {quote(path)}, but there is no such parameter", "UNKNOWN_NAME")
        members += names_by_path[path]
    return tuple(members)
