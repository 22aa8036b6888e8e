import random

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import Limits, MicrotwinError, ModelError, load_model
from support.c_source import elements, xxd
from support.cli import microtwin
from support.digits import FLOAT, INT8

DATA, OTHER = INT8.read_bytes(), FLOAT.read_bytes()
HEX = elements(DATA)


def signed(byte):
    return str(byte - 256 * (byte > 127))


def words(dtype):
    return ", ".join(map(hex, np.frombuffer(DATA, dtype).tolist()))


SPELLINGS = {
    "padded hex": HEX,
    "unpadded hex": elements(DATA, hex),
    "upper case": elements(DATA, "0X{:02X}".format),
    "decimal": elements(DATA, "{:3d}".format),
    "signed": elements(DATA, signed),
    "octal": elements(DATA, "0{:o}".format),
    "suffixes and casts": elements(DATA, "(unsigned char) 0x{:x}U".format),
    "one line": ",".join(map(hex, DATA)),
    "trailing comma": HEX + ",\n",
    "line comments": elements(DATA, line_end=" // 0x00, it's \"} /*\n"),
    "block comments": elements(DATA, "/* 1, 2 }}; // */ {}/**/".format),
    "continued lines": elements(DATA, line_end=" \\\n"),
}

DECLARATIONS = [
    "alignas(16) const unsigned char g_model[] = {%s};",
    "const uint8_t g_model[] PROGMEM = {%s};",
    "const uint8_t PROGMEM g_model [ ]\n=\n{%s};",
    'static const int8_t g_model[9280] __attribute__((aligned(8), section(".a[0]"))) = {%s};',
    "#define SIZE (9 * 1024 + 64)\nALIGN(4) const char g_model[SIZE] DATA_ALIGN_ATTRIBUTE = {%s};",
    "namespace a { namespace b {\nconst unsigned char g_model[sizes[0]] = {%s};\n} }",
    'extern "C" {\n[[gnu::aligned(16)]] const uint8_t g_model[] [[maybe_unused]] {%s};\n}',
    "#include <array>\nconstexpr std::array<uint8_t, 9280> g_model PROGMEM = {{%s}};",
    "const uint8_t /* old[] */ g_model /* [2] */ [] = /* { */ {%s};",
    'const char* url = "http://x/*"; char quote = \'"\'; const uint8_t g_model[] = {%s};',
    "int a[] = {1,2,3,4,5,6,7,8,900}; float b[2] = {.5f, 1e3};\nchar g_model[] = {%s}; int c[]={};",
    "#ifdef __has_attribute\n#define A(x) x[0]\n#endif\nconst char g_model[] A(1) = {%s};",
]


def save(folder, text, name="model.cc"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(tmp_path, spelling):
    path = save(tmp_path, f"const unsigned char m[] = {{{SPELLINGS[spelling]}}};")
    assert load_model(path).data == DATA


@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_declarations_give_the_bytes_and_the_name(tmp_path, declaration):
    path = save(tmp_path, xxd(OTHER) + declaration % HEX)
    assert load_model(f"{path}:g_model").data == DATA


@pytest.mark.parametrize("suffix", [".c", ".cc", ".cpp", ".h", ".hpp"])
def test_saved_on_windows(tmp_path, suffix):
    text = "\ufeff// modèle\n" + xxd(DATA)
    path = save(tmp_path, text.replace("\n", "\r\n"), "model" + suffix)
    assert Interpreter(path).model.data == DATA
    assert microtwin("inspect", path, "--json").json["file_bytes"] == len(DATA)


@pytest.mark.parametrize("type", ["uint16_t", "uint32_t", "int32_t", "uint64_t"])
def test_little_endian_words(type):
    model = load_model(f"const {type} m[] = {{{words(type.removesuffix('_t'))}}};".encode())
    assert model.data == DATA and model.declaration.holds_its_bytes


@pytest.mark.parametrize("text", [HEX, f"\ufeff{HEX},\r\n", f"{{{HEX}}}"])
def test_a_bare_list(text):
    model = load_model(text.encode())
    assert (model.data, model.declaration) == (DATA, None)


@pytest.mark.parametrize(
    ("declaration", "const", "alignment", "holds_its_bytes"),
    [
        ("unsigned char aligned_net[] =", False, 1, True),
        ("const int n = 3;\n#define ALIGN alignas(8)\nuint8_t m[SIZE] PROGMEM =", False, 1, True),
        ("alignas(16) const unsigned char m[] =", True, 16, True),
        ("static const u8 m[] __attribute__((section(S), aligned(8))) =", True, 8, True),
        ("#pragma data_alignment=16\nconst char m[] =", True, 16, True),
        ("const unsigned char m[] DATA_ALIGN_ATTRIBUTE =", True, None, True),
        ("alignas(kAlignment) constexpr std::array<uint8_t, 9280> m =", True, None, True),
        ("const flash_byte m[] =", True, 1, True),
        ("alignas(16) const int m[] =", True, 16, False),
        ("const unsigned m[] =", True, 4, False),
        ("const unsigned short m[] =", True, 2, False),
    ],
)
def test_what_a_declaration_says(declaration, const, alignment, holds_its_bytes):
    found = load_model(f"{declaration} {{{HEX}}};".encode()).declaration
    assert (found.is_const, found.alignment) == (const, alignment)
    assert found.holds_its_bytes == holds_its_bytes


def test_a_model_longer_than_one_chunk():
    data = DATA + random.Random(0).randbytes(400_000)
    assert load_model(xxd(data).encode()).data == data


def test_a_model_in_a_comment_does_not_count():
    assert load_model(f"/*{xxd(OTHER)}*/{xxd(DATA)}".encode()).data == DATA


def test_several_models_need_a_choice(tmp_path):
    path = save(tmp_path, xxd(DATA, "small") + xxd(OTHER, "large"))
    with pytest.raises(ModelError, match=r"2 models: small, large.*model\.cc:small"):
        load_model(path)
    with pytest.raises(ModelError, match="no model 'tiny', only: small, large"):
        load_model(f"{path}:tiny")
    assert load_model(f"{path}:large").data == OTHER


def test_models_of_one_name_are_chosen_by_position(tmp_path):
    path = save(tmp_path, f"#if SMALL\n{xxd(DATA)}#else\n{xxd(OTHER)}#endif\n")
    with pytest.raises(ModelError, match="by position"):
        load_model(f"{path}:model_tflite")
    assert load_model(f"{path}:1").data == OTHER


def test_a_colon_in_a_real_name_is_no_choice(tmp_path):
    save(tmp_path, xxd(OTHER), "model")
    assert load_model(save(tmp_path, xxd(DATA), "model:v2")).data == DATA


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (xxd(DATA)[:5000], "truncated: the array model_tflite has no closing brace"),
        (xxd(DATA[:5000]), "truncated or damaged"),
        (f"char m[] = {{{HEX}, 256}};", "element 9,280 of m is '256', not a byte"),
        (f"char m[] = {{{HEX}, -129}};", "'-129', not a byte"),
        (f"char m[] = {{{HEX}, 0x01 0x02}};", "'0x01 0x02', not a byte"),
        (f"char m[] = {{{HEX},, 1}};", "'', not a byte"),
        ("#pragma once\nextern const unsigned char g_model[];\n", "file that defines it"),
        (xxd(bytes(100)), "no array that is a model"),
        (xxd(b"char m[] = {" + DATA), "starts at element 12 of model_tflite"),
        (f"int m[] = {{{words('<u4')}, 0x100000000}};", "not a word of 4 bytes"),
        ('#include "edge-impulse-sdk/tensorflow/lite/c/common.h"\nint a[] = {1};', "EON"),
        ('#include "incbin.h"\nINCBIN(net, "net.tflite");', "that INCBIN names"),
    ],
    ids=range(12),
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(ModelError, match=message):
        load_model(save(tmp_path, text))


def test_the_file_limit_applies():
    with pytest.raises(ModelError, match="over the limit"):
        load_model(xxd(DATA).encode(), limits=Limits(file_bytes=20_000))


def test_an_output_never_replaces_the_chosen_file(tmp_path):
    path = save(tmp_path, xxd(DATA))
    result = microtwin("run", f"{path}:model_tflite", "-o", path)
    assert (result.status, path.read_text()) == (2, xxd(DATA))


def test_mutated_text_loads_or_is_refused():
    rng, text, outcomes = random.Random(0), xxd(DATA).encode(), set()
    pieces = [b"/*", b"*/", b"//", b'"', b"'", b"{", b"}", b",", b"\\", b"\0", b"-", b"9" * 5000]
    for _ in range(200):
        mutant = bytearray(text)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(rng.choice([100, len(text)]))
            mutant[at : at + rng.randint(0, 3)] = rng.choice(pieces)
        try:
            outcomes.add(load_model(mutant).format)
        except MicrotwinError:
            outcomes.add("refused")
    assert outcomes == {"tflite", "refused"}


def test_an_array_that_powershell_redirected():
    text = f"const unsigned char model[] = {{{', '.join(map(hex, INT8.read_bytes()))}}};\r\n"
    assert load_model(text.encode("utf-16")).data == INT8.read_bytes()
