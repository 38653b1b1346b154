"""Arithmetic on the elements of an array of sizes.

fairseq stores sizes as int32 or uint16. NumPy 1 widened such a scalar to int64 when it met a Python
int, and NumPy 2 does not. This follows names within a function, so it errs on the side of finding.
"""

import ast
import re

ARRAYS = re.compile(r"sizes$|_lengths$|^pointers$")
SCALAR_METHODS = ("size", "num_tokens")
GROWING = (ast.Add, ast.Sub, ast.Mult, ast.Pow, ast.LShift)


def _name(node):
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_array(node):
    return bool(ARRAYS.search(_name(node)))


def _is_element(node, elements):
    if isinstance(node, ast.Subscript):
        return _is_array(node.value) and not isinstance(node.slice, ast.Slice | ast.Constant)
    if isinstance(node, ast.Call) and _name(node.func) in SCALAR_METHODS:
        # A tensor's `size` is given a constant.
        return len(node.args) == 1 and isinstance(node.args[0], ast.Name | ast.Subscript)
    if isinstance(node, ast.Call) and _name(node.func) in ("min", "max"):
        return any(_is_element(arg, elements) or _is_array(arg) for arg in node.args)
    return isinstance(node, ast.Name) and node.id in elements


def _elements(function):
    names = set()
    for node in ast.walk(function):
        if isinstance(node, ast.For | ast.comprehension):
            if any(map(_is_array, ast.walk(node.iter))):
                names |= {x.id for x in ast.walk(node.target) if isinstance(x, ast.Name)}
        elif isinstance(node, ast.Assign) and _is_element(node.value, names):
            names |= {x.id for x in node.targets if isinstance(x, ast.Name)}
    return names


def find(source):
    """The numbers of the lines."""
    lines = set()
    for function in ast.walk(ast.parse(source)):
        elements = _elements(function) if isinstance(function, ast.FunctionDef) else None
        for node in () if elements is None else ast.walk(function):
            if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, GROWING):
                sides = (node.left, node.right) if hasattr(node, "left") else (node.value,)
                found = any(_is_element(side, elements) for side in sides)
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "sum":
                first = node.args[0]
                found = _is_array(first) or _is_element(getattr(first, "elt", first), elements)
            else:
                continue
            lines |= {node.lineno} if found else set()
    return sorted(lines)
