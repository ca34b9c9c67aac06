"""Translates a family's Python to LLVM IR, with each variable on the stack."""

import ast
import itertools

from fuzz import families

_TYPES = {"float32": "float", "float64": "double", "int16": "i16", "int32": "i32", "int64": "i64"}
_TYPES |= {"uint8": "i8", "uint32": "i32"}
_REGISTERS = {"threadIdx": "tid", "blockIdx": "ctaid", "blockDim": "ntid", "gridDim": "nctaid"}
_INTEGER = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "{}div", ast.Mod: "{}rem"}
_INTEGER |= {ast.BitAnd: "and", ast.RShift: "lshr", ast.And: "and", ast.Or: "or", ast.Lt: "icmp {}lt"}
_INTEGER |= {ast.Gt: "icmp {}gt", ast.GtE: "icmp {}ge", ast.Eq: "icmp eq", ast.NotEq: "icmp ne"}
_FLOAT = {ast.Add: "fadd contract", ast.Sub: "fsub contract", ast.Mult: "fmul contract"}
_FLOAT |= {ast.Gt: "fcmp ogt", ast.NotEq: "fcmp une"}


def llvm_text(kernel):
    return _Translator(kernel).module()


def _is_float(type_):
    return not type_.startswith("i")


def _parsed(text):
    return ast.parse(text).body[0]


class _Translator:
    """An operand is a pair of a type and a name."""

    def __init__(self, kernel):
        self._kernel, self._value, self._index = kernel, _TYPES[kernel.dtype], _TYPES[kernel.index]
        self._sign = "u" if kernel.index == "uint32" else "s"
        self._lines, self._globals, self._numbers = [], {}, itertools.count()

    def module(self):
        integers = families.integer_parameters(self._kernel)
        for name in (*"suvxyzijdth", *integers):
            self._lines.append(f"%{name}.at = alloca {self._type_of(name)}")
        scalars = [(self._value, "%s"), *(("i32", f"%{name}") for name in integers)]
        for scalar in scalars:
            self._store(ast.Name(scalar[1][1:]), scalar)
        self._block(ast.parse(families.python_text(self._kernel)).body)
        parameters = [*(f"ptr %{name}" for name in families.arrays(self._kernel)), *map(" ".join, scalars)]
        head = f"define ptx_kernel void @{self._kernel.family}_({', '.join(parameters)}) {{"
        triple = 'target triple = "nvptx64-nvidia-cuda"'
        return "\n".join([triple, *self._globals.values(), head, *self._lines, "ret void", "}"])

    def _type_of(self, name):
        return self._value if name in families.VALUES else self._index

    def _emit(self, type_, instruction):
        self._lines.append(f"{(name := f'%r{next(self._numbers)}')} = {instruction}")
        return type_, name

    def _call(self, type_, name, *operands):
        self._globals[name] = f"declare {type_} @{name}({', '.join(each for each, _ in operands)})"
        call = f"call {type_} @{name}({', '.join(map(' '.join, operands))})"
        return self._lines.append(call) if type_ == "void" else self._emit(type_, call)

    def _cast(self, operand, type_):
        old, name = operand
        if old == type_:
            return operand
        if _is_float(old):
            opcode = "fptosi" if not _is_float(type_) else "fpext" if type_ == "double" else "fptrunc"
        else:
            opcode = "sitofp" if _is_float(type_) else "sext" if int(old[1:]) < int(type_[1:]) else "trunc"
        return self._emit(type_, f"{opcode} {old} {name} to {type_}")

    def _place(self, node):
        """Return the type of a variable or an element, and its address."""
        if isinstance(node, ast.Name):
            return self._type_of(node.id), f"ptr %{node.id}.at"
        array, coordinates = node.value.id, [ast.unparse(each) for each in getattr(node.slice, "elts", [node.slice])]
        position = self._expression(_parsed(families.flat_index(self._kernel, array, coordinates)).value)
        type_ = _TYPES[self._kernel.source_dtype] if array in ("a", "b") else self._value
        pointer, base = ("ptr addrspace(3)", "@tile") if array == "tile" else ("ptr", f"%{array}")
        address = self._emit(pointer, f"getelementptr inbounds {type_}, {pointer} {base}, {' '.join(position)}")
        return type_, " ".join(address)

    def _store(self, node, operand):
        type_, address = self._place(node)
        self._lines.append(f"store {' '.join(self._cast(operand, type_))}, {address}")

    def _block(self, statements):
        for statement in statements:
            self._statement(statement)

    def _statement(self, node):
        label = f"b{next(self._numbers)}"
        match node:
            case ast.Assign([ast.Name("tile")], ast.Call(args=[ast.Constant(size), _])):
                self._globals["tile"] = f"@tile = internal addrspace(3) global [{size} x {self._value}] undef"
            case ast.Assign([target], value):
                self._store(target, self._expression(value))
            case ast.If(test, body) | ast.While(test, body):
                self._lines += [f"br label %{label}.test", f"{label}.test:"]
                self._lines += [f"br i1 {self._expression(test)[1]}, label %{label}, label %{label}.end", f"{label}:"]
                self._block(body)
                self._lines += [f"br label %{label}.{'end' if isinstance(node, ast.If) else 'test'}", f"{label}.end:"]
            case ast.For(name, ast.Call(args=[start, stop, step]), body):
                advance = ast.Assign([name], ast.BinOp(name, ast.Add(), step))
                self._block(
                    [ast.Assign([name], start), ast.While(ast.Compare(name, [ast.Lt()], [stop]), [*body, advance])]
                )
            case ast.Return():
                self._lines += ["ret void", f"{label}:"]
            case ast.Expr(ast.Call(args=[array, position, addend])):
                type_, address = self._place(ast.Subscript(array, position))
                operation = "fadd" if _is_float(type_) else "add"
                self._emit(type_, f"atomicrmw {operation} {address}, {type_} {self._expression(addend)[1]} monotonic")
            case _:
                self._call("void", "llvm.nvvm.barrier0")

    def _expression(self, node):
        match node:
            case ast.Constant(number):
                return self._index, str(number)
            case ast.Name() | ast.Subscript():
                type_, address = self._place(node)
                return self._emit(type_, f"load {type_}, {address}")
            case ast.Attribute(ast.Attribute(_, register), axis):
                return self._cast(
                    self._call("i32", f"llvm.nvvm.read.ptx.sreg.{_REGISTERS[register]}.{axis}"), self._index
                )
            case ast.BoolOp(operator, [*rest, last]):
                return self._expression(ast.BinOp(ast.BoolOp(operator, rest), operator, last) if rest else last)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                (type_, left), (_, right) = self._expression(left), self._expression(right)
                opcode = (_FLOAT if _is_float(type_) else _INTEGER)[type(operator)].format(self._sign)
                return self._emit("i1" if "cmp" in opcode else type_, f"{opcode} {type_} {left}, {right}")
            case ast.IfExp(test, chosen, other):
                operands = [self._expression(each) for each in (test, chosen, other)]
                return self._emit(operands[1][0], f"select {', '.join(map(' '.join, operands))}")
        return self._function(ast.unparse(node.func), [self._expression(each) for each in node.args])

    def _function(self, name, operands):
        if name in ("min", "max"):
            return self._call(self._index, f"llvm.{self._sign}{name}.{self._index}", *operands)
        if name in ("value", "index"):
            return self._cast(operands[0], self._value if name == "value" else self._index)
        shuffle = f"llvm.nvvm.shfl.sync.down.{'f32' if _is_float(self._value) else 'i32'}"
        return self._call(
            self._value, shuffle, ("i32", "-1"), operands[1], self._cast(operands[2], "i32"), ("i32", "31")
        )
