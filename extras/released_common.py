"""Released names of common.py that it no longer uses."""

import ast
import functools
import re
import symtable
from collections import defaultdict


@functools.cache
def code_used_by(source: bytes, *roots: str) -> str:
    """The top-level statements that these names lead to, directly or not, without comments and docstrings."""
    definitions = defaultdict(list)
    for statement in ast.parse(source).body:
        # A statement belongs to the name that it defines, or else to the words left of its first = or (.
        head = getattr(statement, "name", None) or re.split("[=('\"]", ast.unparse(statement))[0]
        for name in re.findall(r"\w+", head):
            definitions[name].append(statement)
    code = ""
    pending = [name for name in roots if name in definitions] or list(definitions)
    while pending:
        for statement in definitions.pop(pending.pop(), ()):
            for node in ast.walk(statement):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    node.body[: bool(ast.get_docstring(node))] = [ast.Pass()]
            text = ast.unparse(statement)
            pending += global_names(symtable.symtable(text, "", "exec")) + re.findall(r": '(\w+)'", text)  # and types
            code += text
    return code


def global_names(scope: symtable.SymbolTable) -> list[str]:
    names = [symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()]
    return sum(map(global_names, scope.get_children()), names)
