"""Build the page into a folder that any static server can serve, with nothing from elsewhere.

    python examples/browser/build.py --serve

It needs fluxlike's `demo` and `onnx` extras, and npm, which fetches onnxruntime-web once.
"""

import argparse
import functools
import http.server
import json
import runpy
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import ClassVar

from fluxlike.interop.onnx import export_onnx

HERE = Path(__file__).resolve().parent
SCRIPTS = ("app.js", "classifier.js", "pixels.js")
RUNTIME_VERSION = "1.31.1"
# One build of the runtime holds both back ends, WebGPU and WebAssembly.
RUNTIME = (
    "ort.webgpu.min.mjs",
    "ort-wasm-simd-threaded.asyncify.mjs",
    "ort-wasm-simd-threaded.asyncify.wasm",
)


def checksums(folder: Path, names) -> str:
    """JSON that gives the checksum of each named file that exists."""
    found = (name for name in names if (folder / name).exists())
    return json.dumps({name: zlib.adler32((folder / name).read_bytes()) for name in found})


def fetch_runtime(folder: Path) -> None:
    """Put onnxruntime-web's files in `folder`, unless this version is there, undamaged."""
    stamp = folder / f"version-{RUNTIME_VERSION}"
    if stamp.exists() and stamp.read_text() == checksums(folder, RUNTIME):
        return
    npm = shutil.which("npm")
    if npm is None:
        raise SystemExit("npm is needed to fetch onnxruntime-web; install Node.js, which has it")
    with tempfile.TemporaryDirectory() as scratch:
        command = [npm, "pack", "--json", f"onnxruntime-web@{RUNTIME_VERSION}"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"npm could not fetch onnxruntime-web:\n{done.stderr}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tarfile.open(Path(scratch, json.loads(done.stdout)[0]["filename"])) as archive:
            for name in RUNTIME:
                (folder / name).write_bytes(archive.extractfile(f"package/dist/{name}").read())
    stamp.write_text(checksums(folder, RUNTIME))


def build(folder: Path, *, progress: bool = True):
    """Write the page, the runtime and the demo's model into `folder`, and give that model."""
    fetch_runtime(folder / "onnxruntime")
    for name in SCRIPTS:
        shutil.copyfile(HERE / name, folder / name)
    digits = runpy.run_path(str(HERE.parent / "digits.py"))
    model = digits["train"](progress=progress)
    test_images, _ = digits["load"]()[1]
    export_onnx(folder / "digits.onnx", model, test_images)
    files = (*SCRIPTS, "digits.onnx", *(f"onnxruntime/{name}" for name in RUNTIME))
    page = (HERE / "index.html").read_text("utf-8")
    page = page.replace("CHECKSUMS = {}", f"CHECKSUMS = {checksums(folder, files)}")
    (folder / "index.html").write_text(page, "utf-8")
    return model


class Handler(http.server.SimpleHTTPRequestHandler):
    # Browsers insist on these types, and some systems' tables have them wrong or not at all.
    extensions_map: ClassVar = {
        ".js": "text/javascript",
        ".mjs": "text/javascript",
        ".wasm": "application/wasm",
    }

    def log_message(self, *_) -> None:
        pass


def server(folder: Path, port: int) -> http.server.ThreadingHTTPServer:
    """A server for this machine only. Port 0 takes any free one."""
    handler = functools.partial(Handler, directory=str(folder))
    return http.server.ThreadingHTTPServer(("127.0.0.1", port), handler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=HERE / "build", help="the folder to write")
    parser.add_argument("--serve", action="store_true", help="serve the page when it is built")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    build(options.out)
    print(f"Built {options.out}")
    if options.serve:
        try:
            with server(options.out, options.port) as running:
                print(f"Open http://127.0.0.1:{running.server_port}/ (Ctrl-C stops)", flush=True)
                running.serve_forever()
        except OSError as error:
            raise SystemExit(f"cannot serve on port {options.port}: {error}; try --port") from None
        except KeyboardInterrupt:
            pass


if __name__ == "__main__":
    main()
