"""The model file: safetensors, whose metadata holds a format version, a checksum and the structure as JSON."""

import stat
from collections.abc import Callable
from typing import Any, get_args

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from clickleaf.model.migration import models_from_format_1
from clickleaf.runtime import stores
from clickleaf.runtime.arrays import Array, allocate
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike, replacing

FORMAT_VERSION = 2
_WORTH_PACKING = 1 << 14


class DamagedFileError(InputError):
    """Or it is gone."""


def write(path: PathLike, state: Any, pack: bool = True, private: bool = False) -> str:
    """Arrays anywhere in `state` become tensors. With `pack`, those that are mostly zeros lose their zero rows."""
    tensors: dict[str, Array] = {}

    def stash(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        name = f"array{len(tensors)}"
        if pack and value.nbytes >= _WORTH_PACKING and (used := _used_rows(value)).mean() < 0.6:
            tensors[name], tensors[f"{name}.rows"] = value.compress(used, axis=0), np.packbits(used)
            return {"array": name, "rows": len(value)}
        tensors[name] = np.ascontiguousarray(value)
        return {"array": name}

    structure = msgspec.json.encode(state, enc_hook=stash).decode()
    version = checksum(structure, tensors)
    header = {"format": FORMAT_VERSION, "checksum": version, "state": structure}
    with replacing(path, private) as temporary:
        temporary.touch()
        mode = stat.S_IMODE(temporary.stat().st_mode)  # safetensors would make the file private
        try:
            safetensors.numpy.save_file(tensors, temporary, {"clickleaf": msgspec.json.encode(header).decode()})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        temporary.chmod(mode)
    return version


def _used_rows(array: Array) -> Array:
    bits = np.ascontiguousarray(array).reshape(len(array), -1)
    bits = bits.view(np.uint64 if bits[0].nbytes % 8 == 0 else f"u{array.itemsize}")
    if bits.shape[1] > 4:
        return np.asarray(bits.any(axis=1))
    return np.asarray(np.logical_or.reduce([column != 0 for column in bits.T]))  # NumPy is slow over short rows


def checksum(structure: str, tensors: dict[str, Array]) -> str:
    digest = xxhash.xxh3_64(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class _Header(msgspec.Struct):
    format: int
    checksum: str = ""
    state: str = ""


def read(path: PathLike, kind: Any, from_format_1: Callable[[Any], Any] = lambda state: state) -> tuple[Any, str]:
    """The state, checked against the type `kind`, and its checksum, which serves as its version.

    `from_format_1` rewrites the structure of an older file, apart from its models.
    """
    if not stores.is_file(str(path)):
        raise DamagedFileError(f"{path}: no such model file.")
    try:
        with stores.local_copy(str(path)) as local, safetensors.safe_open(local, "np") as file:
            header = msgspec.json.decode((file.metadata() or {})["clickleaf"], type=_Header)
            if header.format > FORMAT_VERSION:
                raise InputError(f"{path} is in format {header.format}, from a newer clickleaf. Upgrade to open it.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if checksum(header.state, tensors) != header.checksum:
            raise ValueError("its checksum does not match")
        structure: str | bytes = header.state
        if header.format == 1:
            structure = msgspec.json.encode(from_format_1(models_from_format_1(msgspec.json.decode(structure))))
        # An array is freed once it is copied, unless a migration may have named it twice.
        unstash = _unstasher(tensors.pop if structure is header.state else tensors.__getitem__)
        return msgspec.json.decode(structure, type=kind, dec_hook=unstash), header.checksum
    except InputError:
        raise
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise DamagedFileError(
            f"{path} is damaged, or is no clickleaf model ({error}). Copy or train it again."
        ) from None


def _unstasher(tensor: Callable[[str], Array]) -> Any:
    def unstash(annotation: Any, reference: dict[str, Any]) -> Array:
        stored, (dtype,) = tensor(reference["array"]), get_args(get_args(annotation)[1])
        if dtype is not Any and stored.dtype != dtype:
            raise ValueError(f"expected {dtype.__name__}, found {stored.dtype}")
        shape = (reference.get("rows", len(stored)), *stored.shape[1:])
        array = allocate(shape, stored.dtype, "This model", "Open it on a larger machine.")
        if "fill" in reference:  # a migration's new array, shaped like an old one
            array[:] = float(reference["fill"])
        elif "rows" in reference:
            array[np.unpackbits(tensor(reference["array"] + ".rows"), count=len(array)).view(bool)] = stored
        else:
            array[:] = stored
        return array

    return unstash


def map_in(path: PathLike, kind: Any) -> tuple[Any, str]:
    """`read` without a copy, so that processes share the arrays. Only for a private file written without `pack`."""
    pages = np.memmap(path, np.uint8, "c").view(np.ndarray)
    start = 8 + int(pages[:8].view("<u8")[0])
    layout = msgspec.json.decode(pages[8:start].tobytes())
    header = msgspec.json.decode(layout["__metadata__"]["clickleaf"], type=_Header)

    def mapped(annotation: Any, reference: dict[str, Any]) -> Array:
        entry = layout[reference["array"]]
        first, last = entry["data_offsets"]
        dtype = f"{entry['dtype'][0].lower()}{int(entry['dtype'][1:]) // 8}"
        return pages[start + first : start + last].view(dtype).reshape(entry["shape"])

    return msgspec.json.decode(header.state, type=kind, dec_hook=mapped), header.checksum
