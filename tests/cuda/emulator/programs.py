"""One instantiation of a kernel, built for the host: as a library, or as a sanitized program."""

import ctypes
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.cuda.toolchain import build, missing

_HERE = Path(__file__).parent
_OPTIONS = (
    "-O1",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-threadsafe-statics",
    "-fcf-protection=none",
)
SANITIZERS = {
    "address": ("-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    "thread": ("-g1", "-fsanitize=thread"),
}
_ENVIRONMENT = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
}


class KernelFault(AssertionError):
    """The emulator or a sanitizer stopped a kernel. The message is its report."""


class Library:
    """Runs in this process, on the tensors' own memory."""

    def __init__(self, source, name):
        path = build(_for_host(source, name), *_OPTIONS, "-shared", _object("scheduler.cpp"))
        self._library = ctypes.CDLL(path)
        self._library.signature.restype = self._library.launch.restype = ctypes.c_char_p
        self._library.launch.argtypes = [ctypes.c_longlong] * 4 + [ctypes.c_void_p]
        self.signature = self._library.signature().decode()

    def launch(self, shape, arguments, sizes=None, further=()):
        """`shape` is the blocks, threads, shared bytes and order."""
        values = [ctypes.c_longlong(argument) for argument in arguments]
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        if fault := self._library.launch(*shape, parameters):
            raise KernelFault(fault.decode())

    def close(self):
        pass


class Sanitized:
    """Runs in a process of its own, on copies whose bounds the sanitizer knows."""

    def __init__(self, source, name, sanitizer):
        _require(sanitizer)
        objects = _object("scheduler.cpp"), _object("server.cpp")
        path = build(_for_host(source, name), *_OPTIONS, *SANITIZERS[sanitizer], *objects)
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*_fixed_addresses(), path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._report,
            env=_ENVIRONMENT,
        )
        self.signature = self._process.stdout.readline().decode().strip()
        if not self.signature:
            raise self._fault()

    def launch(self, shape, arguments, sizes, further=()):
        """`sizes` has the bytes behind each argument that is a pointer, and 0 for the others.

        Each of `further` is an argument, one of its words, and the address and size that it names.
        """
        pairs = list(zip(arguments, sizes, strict=True))
        copies = [ctypes.string_at(address, size) if size else b"" for address, size in pairs]
        self._process.stdin.write(struct.pack("4q", *shape))
        for pair, copy in zip(pairs, copies, strict=True):
            self._process.stdin.write(struct.pack("2q", *pair) + copy)
        self._process.stdin.write(struct.pack("q", len(further)))
        for *place, address, size in further:
            copy = ctypes.string_at(address, size)
            self._process.stdin.write(struct.pack("3q", *place, size) + copy)
        self._process.stdin.flush()
        for (address, size), copy in zip(pairs, copies, strict=True):
            result = self._process.stdout.read(size)
            if len(result) != size:
                raise self._fault()
            if result != copy:
                ctypes.memmove(address, result, size)

    def close(self):
        self._process.kill()
        with self._process, self._report:
            pass

    def _fault(self):
        status = self._process.wait()
        self._report.seek(0)
        return KernelFault(self._report.read() or f"the kernel's process ended with {status}")


def _for_host(source, name):
    """The source as it is, but for its declarations of shared memory, which no macro can mend."""
    source = re.sub(r"//.*", "", source)
    source = re.sub(
        r"extern __shared__ ([^;]+) (\w+)\[\];",
        r"\1* const \2 = static_cast<\1*>(emulator::dynamic_shared());",
        source,
    )
    source = re.sub(r"__shared__ ([^;]+);", _static_shared, source)
    # AddressSanitizer guards a template's static variables only if they are private to the file.
    return f"""#include "device.h"
        namespace {{
        #line 1 "kernel.cu"
        {source}
        }}
        const char* signature() {{ return emulator::signature_of({name}); }}
        void emulator::run_thread(void** parameters) {{ call(::{name}, parameters); }}
    """


def _static_shared(match):
    declarators = re.sub(r"\[.*?\]|<.*?>", "", match[1]).split(",")
    names = [declarator.split()[-1] for declarator in declarators]
    calls = "".join(f" emulator::declare_shared(&{name}, sizeof {name});" for name in names)
    return f"static {match[1]};{calls}"


def _object(file):
    return build((_HERE / file).read_text(), *_OPTIONS, "-U_FORTIFY_SOURCE", "-c")


@cache
def _fixed_addresses():
    """Older sanitizers crash at random under the address randomisation of newer kernels."""
    command = [shutil.which("setarch"), platform.machine(), "-R"]
    works = command[0] and subprocess.run([*command, "true"], capture_output=True).returncode == 0
    return command if works else []


@cache
def _require(sanitizer):
    try:
        path = build("int main() {}", *SANITIZERS[sanitizer])
        subprocess.run([*_fixed_addresses(), path], env=_ENVIRONMENT, check=True)
    except (RuntimeError, subprocess.CalledProcessError) as error:
        missing(f"g++'s {sanitizer} sanitizer doesn't work here ({error})")
