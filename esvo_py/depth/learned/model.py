"""A trained network in an ONNX file. Its metadata say which mapper it is for."""

import hashlib
from pathlib import Path

from esvo_py.data import Array
from esvo_py.errors import ModelError

FORMAT = "1"  # changes with the networks' inputs and outputs
SHIPPED = Path(__file__).parent
MOST_BYTES = 100 << 20
THREADS = 2


class Model:
    """Runs on onnxruntime, on the processor. `about` holds the file's metadata."""

    def __init__(self, kind: str, path: Path | None = None) -> None:
        import onnxruntime  # it takes 0.2 s and 30 MB, which the other mappers need not pay

        self.path = path = path or SHIPPED / f"{kind}.onnx"
        if not path.is_file():
            raise ModelError(f"there is no model file {path}; give the file that `esvo train` wrote")
        if path.stat().st_size > MOST_BYTES:
            raise ModelError(f"{path} has over {MOST_BYTES >> 20} MB, so it is no model that `esvo train` wrote")
        self.content = path.read_bytes()
        if not is_whole(self.content):
            raise ModelError(f"{path} is damaged, or no model that `esvo train` wrote; copy or train it again")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = THREADS, 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the tracker needs the other core
        try:
            self._session = onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])
        except Exception as error:  # the runtime's errors have no common base
            reason = str(error).splitlines()[0]
            raise ModelError(f"onnxruntime cannot load {path} ({reason}); upgrade onnxruntime") from None
        self.about: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        if (found := self.about.get("mapper")) != kind:
            raise ModelError(f"{path} is a model for --mapper {found}, not for {kind}; choose that, or another model")
        if (found := self.about.get("format")) != FORMAT:
            raise ModelError(f"{path} has format {found}, and this version reads {FORMAT}; train it again")

    def run(self, **inputs: Array) -> list[Array]:
        """The network's outputs, in their order."""
        return self._session.run(None, inputs)


def digest(content: bytes) -> bytes:
    """A model file ends with this of all before it, as the value of its last metadata entry."""
    return hashlib.sha256(content).hexdigest().encode()


def is_whole(content: bytes) -> bool:
    """ONNX has no checksum, and a changed weight would load and give wrong depth."""
    length = len(digest(b""))
    return content[-length:] == digest(content[:-length])
