import re
import subprocess
import sys

import pytest

import kfuse
from kfuse.backends.cuda import driver
from kfuse.backends.nvptx import codegen
from kfuse.cli import demo, info, main

KERNELS = """
__global__ void __launch_bounds__(128) plain(const float* x, unsigned n, float* out) { out[threadIdx.x] = x[n]; }
__global__ void tiled(int* x) { __shared__ int t[32]; t[threadIdx.x] = *x; __syncthreads(); x[1] = t[x[2]]; }
extern "C" __global__ void polling(volatile int* flag) { while (!*flag) {} }
template <class T> __global__ void set(T* x) { *x = VALUE; }
"""


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr(demo, "_PIXELS", dict.fromkeys(demo._PIXELS, 1001))


def test_demo(device, small_demo, capsys, tmp_path):
    assert main(["demo", "--device", device, "--html", str(tmp_path / "demo.html")]) == 0
    assert "5 launches → 1 kernel" in (tmp_path / "demo.html").read_text(encoding="utf-8")
    output = capsys.readouterr().out
    assert "5 launches -> 1 kernel, 15.6 KiB of temporaries eliminated" in output
    assert re.search(r"24 launches -> \d kernels\n.*\n.* steps of heat", output)
    assert output.count("bit-identical") == 2
    assert re.search(r"Speed-up: \d", output)


def test_demo_notices_a_wrong_pixel(small_demo, capsys, monkeypatch):
    develop = demo._Darkroom.develop

    def spoil(darkroom, picture, *, fuse):
        report = develop(darkroom, picture, fuse=fuse)
        picture[-1] = -0.0 if fuse else 0.0
        return report

    monkeypatch.setattr(demo._Darkroom, "develop", spoil)
    assert main(["demo", "--device", "cpu"]) == 1
    output, errors = capsys.readouterr()
    assert "bit-identical" not in output
    assert "changed 1 of 1,001 pixels" in errors


def test_info_without_a_gpu(capsys, monkeypatch):
    monkeypatch.delenv("KFUSE_DEVICE", raising=False)
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    for row in (r"LLVM +\d", "cuda +none", "default +cpu", r"NVRTC +13\.", r"libdevice +\S+\.bc"):
        assert re.search(row, output)
    assert re.search(r"forwarder +loads: .*\n.*\n +ptxas +13\.", output)
    assert "missing" not in output


def test_info_says_what_is_broken_and_the_way_out(capsys, monkeypatch):
    def broken():
        raise kfuse.DeviceError("it is broken")

    monkeypatch.setattr(driver, "gpu_count", broken)
    monkeypatch.setattr(codegen, "assembler_version", broken)
    monkeypatch.setattr(info, "find_nvcc", lambda: None)
    monkeypatch.setattr(info, "FORWARDER", __file__)
    monkeypatch.setenv("PATH", "")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"forwarder +unusable: .*invalid ELF header.*pip", output)
    assert re.search(r"nvcc +missing.*kfuse\[run\].*\n +g\+\+ +missing", output)
    assert re.search(r"cuda +unusable: it is broken.*'cpu'", output)
    assert re.search(r"nvJitLink +missing.*pip install", output)


@pytest.mark.parametrize(("folder", "is_usable"), [("not/made/yet", True), ("file", False), ("file/below", False)])
def test_cache_info_says_when_nothing_can_be_kept(folder, is_usable, tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path / folder))
    assert main(["cache", "info"]) == 0
    assert ("cannot be written" not in capsys.readouterr().out) == is_usable


def test_inspect(tmp_path, capsys):
    (tmp_path / "kernels.cu").write_text(KERNELS)
    assert main(["inspect", str(tmp_path / "kernels.cu"), "-DVALUE=1", "--instantiate", "set<double>"]) == 0
    kernels = {text.split()[0]: text for text in capsys.readouterr().out.split("\n\n")}
    assert re.search(r"2\. n: unsigned int .*at most 128 threads.*map:", kernels["plain"], re.DOTALL)
    assert re.search("block kernel: .*shared memory", kernels["tiled"])
    assert re.search("opaque: .*a volatile load", kernels["polling"])
    assert "double*" in kernels["set<double>"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.cu"], "absent.cu"),
        (["inspect", "."], "cannot tell the language"),
        (["inspect", "broken.cu"], "broken.cu(2)"),
        (["inspect", "broken.ptx"], "broken.ptx"),
        (["inspect", "broken.ll"], "broken.ll"),
        (["demo", "--device", "tpu"], "there is no device 'tpu'"),
        (["demo", "--html", "absent/demo.html"], "its folder does not exist"),
        (["run", "broken.cu", "--html", "."], "it names a folder"),
        (["exec", "--json", "/dev/stdout", "--", "./absent"], "name a file"),
        (["exec", "--html", "/dev/fd/63", "--", "./absent"], "name a file"),
    ],
)
def test_an_error_is_one_message_and_a_status(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for extension in ("cu", "ptx", "ll"):
        (tmp_path / f"broken.{extension}").write_text("\nnonsense;")
    assert main(arguments) == 1
    output, errors = capsys.readouterr()
    assert not output
    assert errors.startswith("kfuse: ")
    assert message in errors


def test_python_dash_m_passes_the_status_on():
    finished = subprocess.run([sys.executable, "-m", "kfuse", "inspect", "absent.cu"], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_exec_leaves_a_command_its_own_double_dash(separator, monkeypatch):
    commands = []
    monkeypatch.setattr("kfuse.interop.driver.start.execute", lambda command, _: commands.append(command))
    assert main(["exec", "--device", "cuda", *separator, "./app", "-n", "--", "-1"]) == 0
    assert commands == [["./app", "-n", "--", "-1"]]
