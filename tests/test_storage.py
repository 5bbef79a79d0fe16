import copy
import gc
import pickle

import numpy as np
import pytest

from fuelcpu import CpuStorageBytes, FuelError, byte_kernels
from tests.harness import DTYPES


def address(storage):
    return storage.as_slice("u8").ctypes.data


@pytest.mark.parametrize("size", [0, 1, 63, 64, 1000, 1 << 22])
@pytest.mark.parametrize("make", [CpuStorageBytes.alloc, CpuStorageBytes.from_zero_bytes])
def test_new_storage_is_zero_and_aligned(make, size):
    storage = make(size)
    assert (len(storage), storage.len_bytes(), storage.align()) == (size, size, 64)
    assert address(storage) % 64 == 0
    assert storage.bytes() == bytes(size)


def test_constructors_copy():
    source, array = bytearray(b"abcd"), np.arange(6, dtype=">i2").reshape(2, 3).T
    from_bytes, from_slice = CpuStorageBytes.from_bytes(source), CpuStorageBytes.from_slice(array)
    source[0] = array[0, 0] = 9
    assert from_bytes.bytes() == b"abcd"
    assert from_slice.as_slice("i16").tolist() == [0, 3, 1, 4, 2, 5]
    assert CpuStorageBytes.from_slice(np.array([1.5], DTYPES["bf16"])).as_slice("bf16")[0] == 1.5


def test_clones_share_until_written():
    first = CpuStorageBytes.from_bytes(b"\1\2")
    home, second = address(first), first.clone()
    assert address(second) == home
    assert not first.is_uniquely_owned()
    second.bytes_mut()[0] = 7
    assert (bytes(first.bytes()), bytes(second.bytes())) == (b"\1\2", b"\7\2")
    assert address(second) % 64 == 0
    assert first.is_uniquely_owned()
    assert second.is_uniquely_owned()
    assert first.as_slice_mut("u8").ctypes.data == home


def test_a_dropped_clone_gives_ownership_back_and_a_view_never_takes_it():
    storage = CpuStorageBytes.alloc(8)
    clone, view = copy.copy(storage), storage.bytes()
    assert not storage.is_uniquely_owned()
    del clone
    assert storage.is_uniquely_owned()
    assert len(view) == 8


def test_views_are_read_only_and_keep_the_allocation_alive():
    view = CpuStorageBytes.from_slice(np.arange(1 << 20, dtype=np.float32)).as_slice(np.float32)
    gc.collect()
    assert view[-1] == (1 << 20) - 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    assert CpuStorageBytes.alloc(1).bytes().readonly


def test_a_bad_typed_view_fails_before_any_copy():
    storage = CpuStorageBytes.alloc(6)
    clone = storage.clone()
    with pytest.raises(FuelError, match="6 bytes, expected a multiple of 4"):
        clone.as_slice_mut("f32")
    assert address(clone) == address(storage)


def test_a_kernel_writing_to_a_clone_leaves_the_input_intact():
    x = CpuStorageBytes.from_slice(np.float32([1, 2]))
    out = x.clone()
    byte_kernels.add_f32(x, x, out)
    assert (x.as_slice("f32").tolist(), out.as_slice("f32").tolist()) == ([1, 2], [2, 4])


def test_borrowed_memory_is_never_copied():
    arena = np.zeros(9, np.uint8)
    storage = CpuStorageBytes.borrow(arena[1:])
    storage.clone().as_slice_mut("f32")[0] = 1
    assert arena[1:5].view(np.float32)[0] == 1
    assert storage.align() == 1
    with pytest.raises(FuelError, match="read-only"):
        CpuStorageBytes.borrow(b"abcd").bytes_mut()
    with pytest.raises(FuelError, match="contiguous"):
        CpuStorageBytes.borrow(arena[::2])


@pytest.mark.parametrize(
    ("make", "argument", "kind"),
    [
        (CpuStorageBytes.alloc, -1, ValueError),
        (CpuStorageBytes.alloc, 1.5, TypeError),
        (CpuStorageBytes.alloc, 1 << 60, MemoryError),
        (CpuStorageBytes.from_bytes, 3, TypeError),
        (CpuStorageBytes.from_slice, np.array([None]), TypeError),
        (CpuStorageBytes.alloc(8).as_slice, object, TypeError),
    ],
)
def test_bad_arguments(make, argument, kind):
    with pytest.raises(kind, match="CpuStorageBytes") as raised:
        make(argument)
    assert isinstance(raised.value, FuelError)


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("content", [b"", b"abc"])
def test_pickles(protocol, content):
    loaded = pickle.loads(pickle.dumps(CpuStorageBytes.from_bytes(content), protocol))
    assert (bytes(loaded.bytes_mut()), loaded.align()) == (content, 64)


def test_pickles_out_of_band():
    storage, buffers = CpuStorageBytes.from_bytes(b"x" * 10_000), []
    stream = pickle.dumps(storage, 5, buffer_callback=buffers.append)
    assert len(stream) < 200
    assert pickle.loads(stream, buffers=buffers).bytes() == storage.bytes()
