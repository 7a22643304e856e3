"""What PyInstaller cannot see: the modules that are imported on first use, and the libraries loaded by path."""

from pathlib import Path

from PyInstaller.utils import hooks

# An app gets these only by importing them. They would bring a terminal, plots and a web server into every app.
_ON_REQUEST = {"__main__", "_pyinstaller", "cli", "measure", "server"}


def _is_library(module: str) -> bool:
    return _ON_REQUEST.isdisjoint(module.split(".")[1:2])


hiddenimports = hooks.collect_submodules("sfi_gguf", _is_library, on_error="raise")
datas, binaries = hooks.collect_delvewheel_libs_directory(
    "sfi_gguf",
    datas=hooks.collect_data_files("sfi_gguf._llama_cpp", subdir="licenses"),
    binaries=hooks.collect_dynamic_libs("sfi_gguf._llama_cpp"),
)

if any(Path(source).stem.endswith("ggml-cpu") for source, _ in binaries):
    hooks.logger.warning("sfi-gguf was built for this CPU only. To ship the app, freeze it from `pip install .`")
