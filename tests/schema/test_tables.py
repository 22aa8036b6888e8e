"""The reader's hand-typed tables against the generated code of both schemas."""

import pytest

from microtwin.schema import Activation, Op, Padding
from microtwin.schema import slots as schema_slots
from microtwin.schema.bindings import members, table_fields
from microtwin.schema.options import option_layout
from microtwin.schema.tensor import TYPE_NAMES
from support.builder import options_table

formats = pytest.mark.parametrize("format", ["tflite", "circle"])
CIRCLE_NAMES = {"adj_x": "adjoint_lhs", "adj_y": "adjoint_rhs"}


@formats
def test_enumerations(format):
    for ours, theirs in (
        (Op, "BuiltinOperator"),
        (Padding, "Padding"),
        (Activation, "ActivationFunctionType"),
    ):
        assert members(format, theirs).items() <= {m.value: m.name for m in ours}.items()
    types = {code: name.lower() for code, name in members(format, "TensorType").items()}
    assert types.items() <= TYPE_NAMES.items()


@formats
def test_options(format):
    tables = members(format, "BuiltinOptions")
    laid_out = [op for op in Op if option_layout(op)[0] and (format == "circle" or op >= 0)]
    assert len(laid_out) > 40
    for op in laid_out:
        tag, layout = option_layout(op)
        assert tables[tag] == options_table(op.name)
        generated = table_fields(format, tables[tag])
        assert len(layout) == len(generated), op.name
        for ours in layout:
            theirs = generated.get(ours.name) or generated[CIRCLE_NAMES[ours.name]]
            kind = theirs.code or ("ints" if theirs.item_size == 4 else "text")
            assert (ours.slot, ours.kind, ours.default or 0) == (theirs.slot, kind, theirs.default)


@formats
def test_slots(format):
    of_one_schema = {
        "tflite": {"compression_type", "external_buffer"},
        "circle": {"external_buffer"},
    }
    for table, slots in vars(schema_slots).items():
        if table.endswith("Slot"):
            theirs = table_fields(format, table.removesuffix("Slot"))
            ours = {name.lower(): slot for name, slot in vars(slots).items() if name.isupper()}
            for name in ours.keys() - of_one_schema[format]:
                assert ours[name] == theirs[name].slot, (table, name)
