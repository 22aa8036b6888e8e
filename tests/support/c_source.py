"""Writes bytes as C."""


def elements(data, spell="0x{:02x}".format, per_line=12, line_end="\n"):
    spelled = [spell(byte) for byte in range(256)]
    lines = (
        "  " + ", ".join([spelled[byte] for byte in data[start : start + per_line]])
        for start in range(0, len(data), per_line)
    )
    return ("," + line_end).join(lines) + line_end


def xxd(data, name="model_tflite"):
    return (
        f"unsigned char {name}[] = {{\n{elements(data)}}};\n"
        f"unsigned int {name}_len = {len(data)};\n"
    )
