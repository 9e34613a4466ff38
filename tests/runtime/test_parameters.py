"""The layout that Python packs is the one that the compiler gives `struct Params`."""

import contextlib
import re
import struct
from pathlib import Path

import pytest

import sparsetile
from sparsetile.runtime.compiler import CompileError, Program, compile_program, sources
from sparsetile.runtime.parameters import ParameterLayout

PACKAGE = Path(sparsetile.__file__).parent
SHIPPED = [path for path in sorted(PACKAGE.rglob("*.cu*")) if "struct Params {" in path.read_text()]
AWKWARD = """struct Params {
  int a;  // padding follows; float not_a_field;
  TensorMap map;
  float b, *c, d;
  /* int nor_this; */
  const unsigned long long* __restrict__ e;
  const int *f, g;
  u64 h;
  u32 i;
  i64 j;
  unsigned* k;
  int last;
};"""


def pack(layout, values):
    return layout.struct.pack(*layout.in_order(values))


def packs(layout, values):
    with contextlib.suppress(struct.error):
        return pack(layout, values)


def measured(layout):
    """The struct's size, and each field's offset and size, as they show in the packed bytes."""
    zeros = layout.zeros
    fields = {}
    for name in layout.names:
        # The first of these that a field takes has no zero byte in it.
        tries = (packs(layout, zeros | {name: full}) for full in (b"\xff" * 128, 1 / 3, -1, 2**64 - 1, 2**32 - 1))
        start, end = re.search(b"[^\0]+", next(filter(None, tries))).span()
        fields[name] = start, end - start
    return len(pack(layout, zeros)), fields


def compile_assertions(folder, declaration, size, fields):
    lines = ['#include "tma.cuh"', "struct Group;", declaration]
    lines.append(f'static_assert(sizeof(Params) == {size}, "size");')
    for name, (offset, width) in fields.items():
        # NVRTC has no <cstddef>, and so no offsetof. This is what its front end defines that as.
        lines.append(f'static_assert((u64)__INTADDR__(&((Params*)0)->{name}) == {offset}, "offset of {name}");')
        lines.append(f'static_assert(sizeof(Params::{name}) == {width}, "size of {name}");')
    (folder / "layout.cu").write_text("\n".join(lines))
    sources.cache_clear()
    compile_program(Program(folder / "layout.cu"), "sm_90a")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_layouts_are_the_compilers(nvrtc, tmp_path, path):
    source = path.read_text()
    declaration = re.search(r"(?ms)^struct Params \{.*?^\};", source)[0]
    compile_assertions(tmp_path, declaration, *measured(ParameterLayout(source)))


def test_padding_comments_and_mixed_declarations(nvrtc, tmp_path):
    size, fields = measured(ParameterLayout(AWKWARD))
    assert list(fields) == ["a", "map", *"bcdefghijk", "last"]
    compile_assertions(tmp_path, AWKWARD, size, fields)
    with pytest.raises(CompileError, match="offset of c"):
        compile_assertions(tmp_path, AWKWARD, size, fields | {"c": (fields["c"][0] - 4, 8)})


@pytest.mark.parametrize("field", ["int a[4]", "float* a[2]", "double a", "int a = 1", "int a : 3", "unsigned int a"])
def test_a_field_that_cannot_be_packed_is_refused(field):
    with pytest.raises(ValueError, match=re.escape(f"got `{field}`")):
        ParameterLayout(f"struct Params {{ {field}; }};")


def test_a_source_without_the_struct_is_refused():
    with pytest.raises(ValueError, match="declares no struct Params"):
        ParameterLayout("// struct Params { int a; };")


def test_pack_ignores_spare_values_and_never_wraps_around():
    layout = ParameterLayout("struct Params { int a; };")
    assert pack(layout, {"a": -2, "b": 1}) == struct.pack("<i", -2)
    with pytest.raises(struct.error):
        pack(layout, {"a": 2**31})
    with pytest.raises(KeyError, match="a"):
        pack(layout, {})
