"""What an Arrow IPC file would take to decompress, which Arrow's reader neither tells nor bounds.

This follows the same footer as that reader, by File.fbs and Message.fbs of the Arrow format.
"""

import struct

_MAGIC = b"ARROW1"
_METADATA = 1 << 13
"""Bytes in a footer or a message's header. A segment's have under 2 kB."""
_BLOCKS = 32
_V5, _DICTIONARY_BATCH, _RECORD_BATCH = 4, 2, 3
_I16, _U16, _I32, _U32, _I64 = map(struct.Struct, ("<h", "<H", "<i", "<I", "<q"))
_BLOCK, _BUFFER = struct.Struct("<qi4xq"), struct.Struct("<qq")
_BYTE = struct.Struct("B")


class _Table:
    """A flatbuffer's table, found through the offset that is stored at `pointer`."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + _U32.unpack_from(data, pointer)[0]
        fields = self._at - _I32.unpack_from(data, self._at)[0]
        if fields < 0:
            raise ValueError("its Arrow metadata is damaged")
        count = (_U16.unpack_from(data, fields)[0] - 3) // 2
        self._fields: tuple[int, ...] = struct.unpack_from(f"<{count}H", data, fields + 4)

    def has(self, field: int) -> bool:
        return field < len(self._fields) and self._fields[field] > 0

    def number(self, field: int, kind: struct.Struct) -> int:
        if not self.has(field):
            return 0
        return int(kind.unpack_from(self._data, self._at + self._fields[field])[0])

    def table(self, field: int) -> "_Table":
        if not self.has(field):
            raise ValueError("its Arrow metadata is damaged")
        return _Table(self._data, self._at + self._fields[field])

    def structs(self, field: int, kind: struct.Struct) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        start = self._at + self._fields[field] + self.number(field, _U32) + 4
        size = _U32.unpack_from(self._data, start - 4)[0] * kind.size
        return list(kind.iter_unpack(self._data[start : start + size]))


def decompressed_size(data: bytes) -> int:
    """The bytes of all its buffers. Raises ValueError unless it is a file of a few batches."""
    if not data.startswith(_MAGIC) or not data.endswith(_MAGIC):
        raise ValueError("it is not an Arrow file")
    try:
        (size,) = _I32.unpack(data[-10:-6])
        footer = _Table(_metadata(data, len(data) - 10 - size, size))
        blocks = footer.structs(2, _BLOCK) + footer.structs(3, _BLOCK)
        if len(blocks) > _BLOCKS:
            raise ValueError("its number of batches is wrong")
        return sum(_block_size(data, start, size) for start, size, _ in blocks)
    except (struct.error, OverflowError) as error:
        raise ValueError("its Arrow metadata is damaged") from error


def _metadata(data: bytes, start: int, size: int) -> bytes:
    if start < 0 or not 0 < size <= _METADATA:
        raise ValueError("its Arrow metadata is damaged, or larger than a segment's")
    return data[start : start + size]


def _block_size(data: bytes, start: int, size: int) -> int:
    header = _metadata(data, start, size)
    message = _Table(header[8:])
    kind = message.number(1, _BYTE)
    # Older messages have a shorter prefix, and could name their compression elsewhere.
    is_current = header[:8] == struct.pack("<ii", -1, size - 8) and message.number(0, _I16) == _V5
    if not is_current or kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        raise ValueError("its Arrow metadata is damaged")
    batch = message.table(2) if kind == _RECORD_BATCH else message.table(2).table(1)
    total, compressed, body = 0, batch.has(3), start + size
    for offset, length in batch.structs(2, _BUFFER):
        if offset < 0 or length < 0:
            raise ValueError("its Arrow metadata is damaged")
        stated = _I64.unpack_from(data, body + offset)[0] if compressed and length else 0
        total += max(stated, length)
    return total
