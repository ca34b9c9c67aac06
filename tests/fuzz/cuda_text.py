"""Translates a family's Python to CUDA C++."""

import ast

from fuzz import families

_TYPES = {"float32": "float", "float64": "double", "int16": "short", "int32": "int", "int64": "long long"}
_TYPES |= {"uint8": "unsigned char", "uint32": "unsigned"}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.Mod: "%", ast.BitAnd: "&"}
_OPERATORS |= {ast.RShift: ">>", ast.Lt: "<", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_OPERATORS |= {ast.And: "&&", ast.Or: "||"}
_CALLS = {"min": "min((index){}, (index){})", "max": "max((index){}, (index){})", "value": "value({})"}
_CALLS |= {"index": "int({})", "cuda.syncthreads": "__syncthreads()"}
_CALLS |= {"cuda.shfl_down_sync": "__shfl_down_sync({}, {}, {})"}


def cuda_text(kernel):
    pointers = [f"const {_TYPES[kernel.source_dtype]}* {name}" for name in families.arrays(kernel)[:-1]]
    integers = [f"int {name}" for name in families.integer_parameters(kernel)]
    return f"""
    typedef {_TYPES[kernel.dtype]} value;
    typedef {_TYPES[kernel.index]} index;
    typedef {"unsigned long long" if kernel.dtype == "int64" else "value"} atom;
    extern "C" __global__ void {kernel.family}_({", ".join([*pointers, "value* o", "value s", *integers])}) {{
        value u, v;
        index x, y, z, i, j, d, t, h;
        {_Translator(kernel).block(ast.parse(families.python_text(kernel)).body)}
    }}"""


class _Translator:
    def __init__(self, kernel):
        self._kernel = kernel

    def block(self, statements):
        return "{\n" + "\n".join(map(self._statement, statements)) + "\n}"

    def _statement(self, node):
        text = self._expression
        match node:
            case ast.Assign([ast.Name("tile")], ast.Call(args=[size, _])):
                return f"__shared__ value tile[{text(size)}];"
            case ast.Assign([target], value):
                return f"{text(target)} = {text(value)};"
            case ast.If(test, body):
                return f"if ({text(test)}) {self.block(body)}"
            case ast.While(test, body):
                return f"while ({text(test)}) {self.block(body)}"
            case ast.For(ast.Name(name), ast.Call(args=[start, stop, step]), body):
                return f"for ({name} = {text(start)}; {name} < {text(stop)}; {name} += {text(step)}) {self.block(body)}"
            case ast.Return():
                return "return;"
            case ast.Expr(ast.Call(args=[array, position, addend])):
                return f"atomicAdd((atom*)&{text(ast.Subscript(array, position))}, (atom){text(addend)});"
        return f"{text(node.value)};"

    def _expression(self, node):
        text = self._expression
        match node:
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return f"({text(left)} {_OPERATORS[type(operator)]} {text(right)})"
            case ast.BoolOp(operator, operands):
                return f"({f' {_OPERATORS[type(operator)]} '.join(map(text, operands))})"
            case ast.IfExp(test, chosen, other):
                return f"({text(test)} ? {text(chosen)} : {text(other)})"
            case ast.Subscript(ast.Name(array), position):
                coordinates = [text(each) for each in getattr(position, "elts", [position])]
                return f"{array}[{families.flat_index(self._kernel, array, coordinates)}]"
            case ast.Call(function, arguments):
                return _CALLS[ast.unparse(function)].format(*map(text, arguments))
            case ast.Attribute():
                return f"(index){ast.unparse(node).removeprefix('cuda.')}"
        return ast.unparse(node)
