"""Whether this fairseq's criterion is one that our drop-in for it is known to equal."""

import ast
import hashlib
import inspect
import sys
from functools import cache
from typing import Any

# Of each of these modules in the official repository, from February 2021 on.
_KNOWN: dict[str, str] = {
    "criterions.cross_entropy": "b37e4700a9",
    "criterions.ctc": "41ed611416 634e102572 0409ec1708 890dd7bd45 43e4431b3c",
    "criterions.fairseq_criterion": "0a71956735",
    "criterions.hubert_criterion": "af92f31dde",
    "criterions.label_smoothed_cross_entropy": "40c19a5621 12b8b6f6e0 ac5ed4590d",
    "criterions.label_smoothed_cross_entropy_with_alignment": "ecd07bd309 cd4c6b8278",
    "criterions.label_smoothed_cross_entropy_with_ctc": "ab8c8b31e7",
    "criterions.masked_lm": "20e79efeb4 096d8f2755",
    "criterions.wav2vec_criterion": "fa5718c106 361bb92e87 ac5db46eac d42269f880 b65fee4959",
    "modules.cross_entropy": "3be69efe81",
}
_LAYOUT = (ast.Import, ast.ImportFrom)


def _meaning(node: Any) -> Any:
    """Without imports, docstrings, and the empty fields that newer Pythons add."""
    if isinstance(node, list):
        return [_meaning(x) for x in node if not (isinstance(x, _LAYOUT) or _is_text(x))]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _meaning(x)) for name, x in ast.iter_fields(node) if x not in (None, [])]
    return type(node).__name__, fields


def _is_text(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def fingerprint(tree: ast.Module) -> str:
    return hashlib.sha256(repr(_meaning(tree)).encode()).hexdigest()[:10]


def _is_as_written(owner: Any, tree: Any, module: Any) -> bool:
    """A project may have replaced a function or added a method after the file was imported."""
    written = {x.name for x in tree.body if isinstance(x, ast.FunctionDef)}
    members = vars(owner) if owner is not module else {x: vars(module).get(x) for x in written}
    for name, member in members.items():
        function = getattr(member, "__func__", member)
        if name in written or inspect.isfunction(function):
            file = getattr(getattr(function, "__code__", None), "co_filename", "")
            if file != module.__file__ and not _is_our_repair(function):
                return False
    return True


def _is_our_repair(function: Any) -> bool:
    scope = getattr(function, "__globals__", {}).get("__name__", "")
    return scope.startswith(("fairseq_ext.compat.", "_fairseq_ext_compat."))


@cache
def _known_tree(module: Any) -> ast.Module | None:
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):
        return None
    known = _KNOWN.get(module.__name__.removeprefix("fairseq."), "")
    return tree if fingerprint(tree) in known.split() else None


def _is_known(thing: Any) -> bool:
    """A class or a function, with the module that it comes from."""
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if (tree := _known_tree(module)) is None or not _is_as_written(module, tree, module):
        return False
    node = next((x for x in ast.walk(tree) if getattr(x, "name", "") == thing.__name__), None)
    return bool(node) and (not inspect.isclass(thing) or _is_as_written(thing, node, module))


def is_known_stock(criterion: type) -> bool:
    parts = [x for x in criterion.__mro__ if not x.__module__.startswith(("torch.", "builtins"))]
    # Only `masked_lm` has a part of its loss in another module.
    if modules := getattr(sys.modules.get(criterion.__module__), "modules", None):
        parts.append(modules.cross_entropy)
    return all(map(_is_known, parts))
