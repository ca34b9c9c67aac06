"""Files as editors save them give the same kernels."""

import codecs
import os

import numpy as np
import pytest

import kfuse
from frontends.bodies import PTX_HEADER, run
from kfuse.cli import main
from kfuse.frontends import sources

FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: text.encode("latin-1"),
    "latin-1 after a mark": lambda text: codecs.BOM_UTF8 + text.encode("latin-1"),
    "non-latin": lambda text: text.replace("café", "ядро 核 \u2028 🙂").encode(),
    "gbk": lambda text: text.replace("café", "中文注释").encode("gbk"),
    "dos": lambda text: text.encode() + b"\x1a",
}
SOURCES = {
    "a b.CU": '// café\n#include "my parts/first.h"\n#include "second.h"\n__global__ void k(int*x){ *x = answer(); }\n',
    "a b.PTX": f"// café\n{PTX_HEADER}.entry k(.param .u64 x) {{\n.reg .b64 p;ld.param.u64 p,[x];st.u32 [p], 42;\n}}",
    "a b.LL": "; café\ndefine ptx_kernel void @k(ptr %x) {\nstore i32 42, ptr %x\nret void\n}\n",
}
HEADERS = {  # two of one name, and one that is reached by two names
    "my parts/first.h": '// café\n#include "second.h"\n#include "../second.h"\n',
    "my parts/second.h": "// café\n#define FORTY \\\n 40\n",
    "second.h": "#pragma once\n// café\n__host__ __device__ int answer() { return FORTY + 2; }\n",
}


@pytest.fixture
def save(tmp_path):
    def saved(files, form):
        paths = [tmp_path / "мои ядра" / name for name in files]
        for path, text in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(FORMS[form](text))
        return paths

    return saved


def answer_of(program):
    return run(kfuse.Queue("cpu"), program["k"], 1, np.zeros(1, np.int32))[0].item()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_value(save, form):
    save(HEADERS, form)
    assert [answer_of(kfuse.Program.from_file(path)) for path in save(SOURCES, form)] == [42] * 3


def test_compile_all_and_inspect_read_them_too(save, capsys):
    save(HEADERS, "cr")
    paths = save(SOURCES, "utf-16")
    items = [*paths, *map(str, paths), *(path.read_bytes() for path in paths[1:])]
    assert list(map(answer_of, kfuse.compile_all(items, jobs=2))) == [42] * 8
    assert main(["inspect", str(paths[0])]) == 0
    assert "x: int*" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("form", "of_headers"), [("utf-16", "cr"), ("cr", "utf-16"), ("utf-8 with a mark", "dos")])
def test_a_whole_program_runs(save, capfd, form, of_headers):
    save(HEADERS, of_headers)
    host = '#include <cstdio>\nint main() { int *x, y; cudaMalloc(&x, 4); k<<<1, 1>>>(x);\ncudaMemcpy(&y, x, 4, cudaMemcpyDeviceToHost); printf("%d %d %s", y, __LINE__, __FILE__); }'  # noqa: E501
    (path,) = save({"a b.CU": SOURCES["a b.CU"] + host}, form)
    assert main(["run", "--device", "cpu", str(path)]) == 0
    assert capfd.readouterr().out == f"42 7 {path}"


@pytest.mark.parametrize(("content", "cause"), [(codecs.BOM_UTF8, "is empty"), (b"\x7fELF\x02\x01", "is a cubin")])
@pytest.mark.parametrize("command", ["run", "inspect"])
def test_commands_name_what_is_not_source(tmp_path, capsys, command, content, cause):
    (tmp_path / "a.cu").write_bytes(content)
    assert main([command, str(tmp_path / "a.cu")]) == 1
    assert f"a.cu {cause}" in capsys.readouterr().err


def test_an_error_in_a_decoded_header_names_its_file_and_line(save):
    paths = save(HEADERS | {"second.h": "\n\nnonsense;"}, "utf-16")
    with pytest.raises(kfuse.CompileError) as caught:
        kfuse.Program.from_file(save(SOURCES, "crlf")[0])
    assert (caught.value.file, caught.value.line) == (str(paths[2]), 3)


def test_a_header_in_memory_wins_and_a_binary_one_may_be_skipped(save):
    paths = save(HEADERS, "utf-16")
    paths[1].write_bytes(b"\x7fELF")
    source = '#if 0\n#include <my parts/second.h>\n#endif\n#include "forty.h"\n#include <second.h>\n'
    save({"forty.h": "#define FORTY 0"}, "cr")
    source += "__global__ void k(int* x) { *x = answer(); }"
    options = ["-I", str(paths[2].parent)]
    assert answer_of(kfuse.Program.from_cuda(source, headers={"forty.h": "#define FORTY 40"}, options=options)) == 42


def test_a_folder_need_not_be_named_in_utf_8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / "a.h").write_text("#define ANSWER 42", encoding="utf-16")
    (folder / "a.cu").write_text('#include "a.h"\n__global__ void k(int* x) { *x = ANSWER; }')
    assert answer_of(kfuse.Program.from_file(folder / "a.cu")) == 42


@pytest.mark.parametrize("host", ["", "#include <sys/types.h>\n"], ids=["NVRTC", "nvcc"])
def test_includes_as_windows_allows_them(save, host):
    save(HEADERS, "crlf")
    source = host + SOURCES["a b.CU"].replace("parts/", "parts\\\\") + "#include <cuda\\std\\version>"
    assert answer_of(kfuse.Program.from_file(*save({"a.cu": source}, "latin-1 after a mark"))) == 42
    with pytest.raises(kfuse.CompileError, match=r"There is .*my parts/first\.h, but letter case matters"):
        kfuse.Program.from_file(*save({"a.cu": source.replace("my parts", "My Parts")}, "crlf"))


def test_a_comment_that_may_hide_the_next_line_is_refused():
    source = "__global__ void k(int* x) {\n*x = 41; // 表\n++*x;\n}"
    assert answer_of(kfuse.Program.from_cuda(source.encode())) == 42
    with pytest.raises(kfuse.CompileError, match=r"line 2 .* save it as UTF-8"):
        kfuse.Program.from_cuda(source.encode("shift_jis"))


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ['puts("café\\n 5 µs ±1 °C");', "// é\n" + "{}[]+-*/;" * 50, "x;", "a;\0", ""])
def test_text_is_read_exactly_however_little_it_looks_like_prose(text, encoding):
    assert sources.decode(text.encode(encoding), "it") == text.rstrip("\0")
