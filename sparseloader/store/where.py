"""The rows that an expression picks, as `DataFrame.query` means it."""

from __future__ import annotations

import ast
import inspect
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from ..errors import FormatError, listing, warn
from .annotations import Table
from .pieces import end_to_end, lengthened

#: A string, a name in backticks, a variable, or what pandas reads otherwise than Python does.
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|`(?P<quoted>(?:[^`]|``)*)`|@(?P<variable>[^\W\d]\w*)|[&|\r\n]"
)
_OPERATORS = {"&": " and ", "|": " or "}
#: Methods whose result for a row depends on that row alone.
_ROW_METHODS = frozenset({
    "abs", "between", "eq", "ge", "gt", "isna", "isnull", "le", "lt", "ne", "notna", "notnull",
    "round",
})  # fmt: skip
_ROW_TEXT_METHODS = frozenset({
    "casefold", "contains", "count", "endswith", "find", "fullmatch", "len", "lower", "lstrip",
    "match", "removeprefix", "removesuffix", "replace", "rstrip", "slice", "startswith", "strip",
    "upper",
})  # fmt: skip


class WhereError(ValueError):
    """An expression that can't be worked out."""


class UnknownNameError(WhereError, KeyError):
    """An expression names what isn't there: a bad value to some callers, a bad key to others."""

    __str__ = ValueError.__str__  # KeyError would quote the message


def rows_where(table: Table, where: str) -> np.ndarray:
    """The rising int64 numbers of the rows that ``table.frame.query(where)`` would give.

    Only the columns that it names are read. They are read in pieces, unless the answer for a row
    may depend on other rows, as in ``x > x.mean()``. ``@name`` is a variable of the first caller
    outside this package. A row for which the answer is missing isn't picked.
    """
    query = _Query.of(where, table)
    pieces = table.pieces(list(query.columns.values()), index=query.needs_index)
    masks = []
    for piece in lengthened(pieces) if query.is_by_row(query.tree) else [end_to_end(pieces)]:
        piece.columns = pd.Index(list(query.columns), object)
        masks.append(query.mask(piece))
    rows = np.flatnonzero(np.concatenate(masks))
    if not len(rows):
        query.explain_nothing(piece)
    return rows


@dataclass(frozen=True)
class _Query:
    where: str
    #: The same in plain Python, in which `columns`, `quoted` and `variables` have identifiers.
    text: str
    tree: ast.expr
    columns: dict[str, Any]
    #: Names in backticks that are no column's.
    quoted: dict[str, str]
    variables: dict[str, Any]
    needs_index: bool
    available: list[Any]

    @classmethod
    def of(cls, where: str, table: Table) -> _Query:
        if not isinstance(where, str):
            raise TypeError(
                f"where must be text such as \"tissue == 'lung'\", not {type(where).__name__}. "
                "For a mask or row numbers, use take() or a loader's rows=."
            )
        quoted: dict[str, str] = {}
        variables: dict[str, Any] = {}

        def plain(token: re.Match[str]) -> str:
            if token["quoted"] is not None:
                quoted[key := f"_quoted_{len(quoted)}_"] = token["quoted"].replace("``", "`")
            elif token["variable"] is not None:
                variables[key := f"_variable_{len(variables)}_"] = _variable(
                    token["variable"], where
                )
            else:
                return token["text"] or _OPERATORS.get(token[0], " ")
            return f" {key}"

        text = _TOKEN.sub(plain, where).strip()
        try:
            tree = ast.parse(text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise WhereError(
                f"where={where!r} is not an expression ({getattr(error, 'msg', error)}). Compare "
                "with ==, put text in quotes, and put a column's name in backticks if it has "
                "spaces or signs, as in \"`cell type` == 'B cell' and n_genes > 200\"."
            ) from None
        used = dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        names = {key: quoted.get(key, key) for key in used if key not in variables}
        columns = {key: name for key, name in names.items() if name in table.names}
        for name in columns.values():
            if table.names.count(name) > 1:
                raise WhereError(f"where={where!r}: obs has several columns named {name!r}")
        functions = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        needs_index = any(  # the index, its name, or a mistake that is told from these
            isinstance(node, ast.Name) and node.id in names and node.id not in columns
            for node in ast.walk(tree)
            if id(node) not in functions
        )
        others = {key: name for key, name in quoted.items() if key not in columns}
        query = cls(where, text, tree, columns, others, variables, needs_index, table.names)
        # pandas lines up a Series by the index, and methods such as idxmax() use it.
        return query if query.is_by_row(tree) else replace(query, needs_index=True)

    def is_by_row(self, node: ast.AST) -> bool:
        """Whether `node` is sure to give each row a value that no other row has a say in."""
        match node:
            case ast.Constant():
                return True
            case ast.Name(id=name):
                return name not in self.variables or pd.api.types.is_scalar(self.variables[name])
            case ast.UnaryOp(operand=operand):
                return self.is_by_row(operand)
            case ast.BinOp(left=left, right=right) if not isinstance(node.op, ast.MatMult):
                return self.is_by_row(left) and self.is_by_row(right)
            case ast.BoolOp(values=values):
                return all(map(self.is_by_row, values))
            case ast.Compare(left=left, ops=[ast.In() | ast.NotIn()], comparators=[right]):
                return self.is_by_row(left) and self._is_fixed(right)
            case ast.Compare(
                left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[ast.List() as right]
            ):
                return self.is_by_row(left) and self._is_fixed(right)
            case ast.Compare(left=left, ops=ops, comparators=others):
                has_in = any(isinstance(op, ast.In | ast.NotIn) for op in ops)
                return not has_in and all(map(self.is_by_row, [left, *others]))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):  # such as log or abs
                return hasattr(np, name) and all(map(self.is_by_row, args))
            case ast.Call(func=ast.Attribute(value=owner, attr=method)):
                arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
                if isinstance(owner, ast.Attribute) and owner.attr == "str":
                    owner, is_known = owner.value, method in _ROW_TEXT_METHODS
                elif method in _ROW_METHODS:
                    return all(map(self.is_by_row, [owner, *arguments]))
                else:
                    is_known = method == "isin"
                return is_known and self.is_by_row(owner) and all(map(self._is_fixed, arguments))
        return False

    def _is_fixed(self, node: ast.AST) -> bool:
        """Whether `node` is made of constants and variables."""
        return all(n.id in self.variables for n in ast.walk(node) if isinstance(n, ast.Name))

    def mask(self, piece: pd.DataFrame) -> np.ndarray:
        levels = {
            key: piece.index.get_level_values(name).to_series(index=piece.index)
            for key, name in self.quoted.items()
            if name in piece.index.names
        }
        try:
            result = piece.eval(
                self.text,
                engine="python",
                resolvers=[levels, self.variables],
                local_dict={},
                global_dict={},
            )
        except pd.errors.UndefinedVariableError:
            raise self._unknown(piece) from None
        except (MemoryError, FormatError, Warning):
            raise
        except Exception as error:  # pandas has no one class for an expression that it refuses
            types = ", ".join(f"{self.columns[key]!r} is {t}" for key, t in piece.dtypes.items())
            raise WhereError(
                f"where={self.where!r} can't be worked out ({type(error).__name__}: {error})."
                + f" In obs, {types}." * bool(types)
            ) from error
        is_column = np.shape(result) == (len(piece),)
        if not is_column or not _are_truths(column := pd.Series(result)):
            found = f"{column.dtype} values" if is_column else "no value for each row"
            raise WhereError(
                f"where={self.where!r} must be true or false for each row, and it gives {found}. "
                'Compare a column with something, as in "n_genes > 200".'
            )
        if isinstance(result, pd.Series) and not result.index.equals(piece.index):
            raise WhereError(f"where={self.where!r} gives values for other rows than those of obs")
        if column.dtype == bool:
            return np.asarray(column)
        return np.asarray(column.astype("boolean").to_numpy(bool, na_value=False))

    def _unknown(self, piece: pd.DataFrame) -> UnknownNameError:
        known = {*self.columns, *self.variables, *piece.index.names, "index", "inf"}
        called = {id(node.func) for node in ast.walk(self.tree) if isinstance(node, ast.Call)}
        nodes = (n for n in ast.walk(self.tree) if isinstance(n, ast.Name) and id(n) not in called)
        names = [self.quoted.get(node.id, node.id) for node in nodes if node.id not in known]
        names = list(dict.fromkeys(name for name in names if name not in known))
        close = [m for n in names for m in get_close_matches(n, map(str, self.available), 1)]
        hint = f"Did you mean {listing(close)}?" if close else "Text goes in quotes."
        return UnknownNameError(
            f"where={self.where!r}: obs has no column {listing(names)}. {hint} A name with spaces "
            f"or signs goes in backticks. Available: {listing(self.available, 50)}"
        )

    def explain_nothing(self, piece: pd.DataFrame) -> None:
        """After no row was picked: warn of a label that its column doesn't have."""
        for key, label in self._compared_labels():
            dtype = piece[key].dtype
            if isinstance(dtype, pd.CategoricalDtype) and label not in dtype.categories:
                warn(
                    f"where={self.where!r} picks no row, and obs[{self.columns[key]!r}] has no "
                    f"label {label!r}. It has {listing(dtype.categories, 20)}"
                )
                return

    def _compared_labels(self) -> Iterator[tuple[str, Any]]:
        for node in ast.walk(self.tree):
            match node:
                case ast.Compare(ast.Name(id=key), [ast.Eq() | ast.In()], [right]):
                    labels = getattr(right, "elts", [right]) if key in self.columns else []
                    yield from ((key, n.value) for n in labels if isinstance(n, ast.Constant))


def _are_truths(column: pd.Series) -> bool:
    if column.dtype.kind == "O":  # booleans with gaps
        return pd.api.types.infer_dtype(column.dropna().astype(object)) in ("boolean", "empty")
    return bool(column.dtype.kind == "b")


def _variable(name: str, where: str) -> Any:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "sparseloader":
        frame = frame.f_back
    scope: Mapping[str, Any] = ChainMap(frame.f_locals, frame.f_globals) if frame else {}
    if name not in scope:
        raise UnknownNameError(
            f"where={where!r}: there is no variable {name!r} where sparseloader was called. "
            "Write its value into the expression."
        )
    return scope[name]
